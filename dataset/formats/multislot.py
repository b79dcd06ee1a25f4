"""Paddle's multi-slot lines: for each slot, a count and then that many values."""

import numpy as np

from slotrain._native import I32, I64, U8, jit
from slotrain.dataset.formats.base import PositionalFormat
from slotrain.dataset.formats.cells import Cells, set_fault
from slotrain.dataset.formats.scanning import borrowed, byte_at, split_at_blanks
from slotrain.dataset.formats.values import Fault, parse_digits
from slotrain.dataset.lines import Lines


@jit
def _cut(
    text: U8,
    starts: I64,
    ends: I64,
    widths: I64,
    extra_slots: bool,
    edges: I32,
    ranges: I32,
    faults: I32,
) -> None:
    text, edges, faults = borrowed(text), borrowed(edges), borrowed(faults)
    tokens = 0
    for row in range(len(starts)):
        token = tokens
        tokens = split_at_blanks(text, starts[row], ends[row], edges, tokens)
        for field in range(len(widths)):
            if token == tokens:
                set_fault(faults, row, Fault.ENDS_BEFORE_SLOT.value, field, 0, 0)
                break
            start, end = edges[np.uint64(2 * token)], edges[np.uint64(2 * token + 1)]
            token += 1
            count = 1
            # A branch, so that the processor runs ahead to the next slot on a guess of 1.
            if end - start != 1 or byte_at(text, start) != ord("1"):
                written, fault = parse_digits(text, start, end)
                if fault or written >= np.uint64(2**31):
                    set_fault(faults, row, Fault.NOT_A_COUNT.value, field, start, end)
                    break
                count = int(np.int64(written))
            if widths[field] and count and count != widths[field]:
                set_fault(faults, row, Fault.WRONG_WIDTH.value, field, count, 0)
                break
            if token + count > tokens:
                set_fault(faults, row, Fault.ENDS_WITHIN_SLOT.value, field, tokens - token, count)
                break
            ranges[row, field, 0], ranges[row, field, 1] = token, token + count
            token += count
        if token < tokens and not extra_slots and not faults[row, 0]:
            start, end = edges[2 * token], edges[2 * tokens - 1]
            set_fault(faults, row, Fault.EXTRA_TOKENS.value, -1, start, end)


class MultiSlot(PositionalFormat):
    options = (*PositionalFormat.options, "parse_ins_id", "parse_content", "parse_logkey")

    def cut(self, lines: Lines) -> Cells:
        cells = Cells.for_lines(lines, len(self.fields))
        # A wrong count is named where it is, not at the later slot that it throws out of step.
        widths = [
            slot.width if slot and slot.kind not in ("sparse", "skip") and not slot.separator else 0
            for slot in self.fields
        ]
        _cut(
            *(lines.text, lines.starts, lines.ends, np.array(widths), self.spec.extra_slots),
            *(cells.edges, cells.ranges, cells.faults),
        )
        return cells
