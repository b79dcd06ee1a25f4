"""PaddleRec's lines: `click:1 dense:0.5 dense:0.25 1:4021 2:77`."""

from slotrain.dataset.formats.pairs import PairFormat


class SlotValue(PairFormat):
    slot_first = True
