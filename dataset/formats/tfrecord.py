"""TensorFlow's record files of `tf.train.Example`, plain or gzipped.

A record is its length in eight bytes, a checksum, the message and another checksum. The message has
a map from each feature's name to a list of bytes, of floats or of integers.
"""

import contextlib
import enum
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from slotrain._native import I32, I64, U8, U64, address_of, copy_bytes, inline, jit
from slotrain._native.scanning import borrowed, byte_at, word_at
from slotrain.dataset.formats.arrays import from_numpy, in_lists
from slotrain.dataset.formats.base import Range, column_name
from slotrain.dataset.formats.faults import Rejection
from slotrain.dataset.formats.settings import FormatSettings
from slotrain.dataset.formats.typed import BatchFormat
from slotrain.dataset.formats.values import xxh64
from slotrain.dataset.io import lines
from slotrain.dataset.io.checksums import has_checksum
from slotrain.dataset.io.kinds import GZIP, HEAD_BYTES, TFRECORD, binary_kind, is_tfrecord, mismatch
from slotrain.dataset.io.lines import PADDING_BYTES, fill, padded
from slotrain.dataset.io.slabs import scratch
from slotrain.dataset.io.sources import Chunk, File, open_stored, open_text
from slotrain.dataset.limits import LINE_BYTES_MAX
from slotrain.dataset.parsed import Parsed
from slotrain.errors import InputError

_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4
#: Protobuf's wire types, and the fields of a `Feature`.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_KINDS = {_BYTES: "bytes", _FLOATS: "floats", _INTEGERS: "integers"}
_LOW_HALF = np.uint64(2**32 - 1)
_HEAD_RECORDS = 64
#: In place of a kind: the feature's values are only counted, so any will do.
_ANY_KIND = -1


class _Fault(enum.IntEnum):
    CHECKSUM = 1
    NO_EXAMPLE = 2
    SEQUENCE = 3
    OTHER_KIND = 4


_CAUSES = {
    _Fault.CHECKSUM: "its checksum is wrong, so it is damaged",
    _Fault.NO_EXAMPLE: "it is not a tf.train.Example",
    _Fault.SEQUENCE: "it is a tf.train.SequenceExample; write each of its lists as a feature",
}


class Records(NamedTuple):
    """Message i is `text[starts[i]:ends[i]]`, and its checksum follows it."""

    text: U8
    starts: I64
    ends: I64

    def part(self, rows: Any) -> "Records":
        return Records(self.text, self.starts[rows].copy(), self.ends[rows].copy())


@jit
def _find_records(text: U8, size: int) -> tuple[I64, int]:
    """Where each whole record begins and the last ends, and the next one's length, or -1 if bad."""
    bounds, count, length = np.zeros(size // 16 + 1, np.int64), 0, 0
    while bounds[count] + _HEADER_BYTES <= size:
        at = bounds[count]
        if not has_checksum(text, at, at + 8):
            return bounds[: count + 1], -1
        length = int(np.int64(min(word_at(text, at), np.uint64(2**62))))
        if length > LINE_BYTES_MAX or at + _HEADER_BYTES + length + _CHECKSUM_BYTES > size:
            break
        count += 1
        bounds[count] = at + _HEADER_BYTES + length + _CHECKSUM_BYTES
    return bounds[: count + 1], length


def is_gzipped(path: str) -> bool:
    """TensorFlow gives such a file no ending of its own."""
    with open_stored(path) as stored:
        start: bytes = stored.read(_HEADER_BYTES)
    return start.startswith(GZIP) and not is_tfrecord(start)


def read_records(chunk: Chunk, pipe_command: str | None = None) -> Generator[Records, None, None]:
    """A file's records, a few megabytes at a time. Damage to a length hides all that follow."""
    codec = "gzip" if is_gzipped(chunk.path) else None
    rest, count, at_end = np.empty(0, np.uint8), 0, False
    with open_text(chunk, pipe_command, codec=codec) as stream:
        while not at_end:
            text = scratch(len(rest) + lines.BLOCK_BYTES + PADDING_BYTES, np.uint8)
            text[: len(rest)] = rest
            size = len(rest) + fill(stream, text[len(rest) : -PADDING_BYTES])
            at_end = size < len(text) - PADDING_BYTES
            bounds, length = _find_records(text, size)
            rest, count = text[bounds[-1] : size].copy(), count + len(bounds) - 1
            if len(bounds) > 1:
                yield Records(text, bounds[:-1] + _HEADER_BYTES, bounds[1:] - _CHECKSUM_BYTES)
            if length < 0 or length > LINE_BYTES_MAX or (at_end and len(rest)):
                raise _unreadable(chunk.path, count + 1, length, rest[:HEAD_BYTES].tobytes())


def _unreadable(path: str, record: int, length: int, head: bytes) -> InputError:
    if length > LINE_BYTES_MAX:
        cause = f"it is longer than the limit of {LINE_BYTES_MAX >> 20} MiB"
    elif record == 1 and binary_kind(head) != TFRECORD:
        return InputError(f"cannot read {path}: {mismatch(head, 'tfrecord', 'TFRecord', '')}")
    elif length < 0:
        cause = "the checksum of its length is wrong, so the TFRecord file is damaged"
    else:
        cause = "the file ends within it, so it is cut off"
    return InputError(f"{path}, record {record}: {cause}")


@inline
def _varint(text: U8, at: int) -> tuple[np.uint64, int]:
    """A number and where it ends, which is past any text if it is too long."""
    value = np.uint64(0)
    for place in range(10):
        byte = byte_at(text, at + place)
        value |= np.uint64(byte & 127) << np.uint64(7 * place)
        if byte < 128:
            return value, at + place + 1
    return value, 2**40


@inline
def _field(text: U8, at: int, end: int) -> tuple[int, int, int, int]:
    """A field's number, wire type and span. Number 0 if it is none, or goes past `end`."""
    tag, start = _varint(text, at)
    wire, stop = int(np.int64(tag & np.uint64(7))), 2**40
    if start < end and (wire == _VARINT) | (wire == _SIZED):
        size, stop = _varint(text, start)
        if wire == _SIZED:
            start, stop = stop, stop + int(np.int64(min(size, np.uint64(2**40))))
    elif (wire == _FIXED32) | (wire == _FIXED64):
        stop = start + (4 if wire == _FIXED32 else 8)
    return (int(np.int64(tag >> np.uint64(3))) if stop <= end else 0), wire, start, stop


@inline
def _read_list(text: U8, at: int, end: int, kind: int, words: U64, count: int) -> int:
    """Append a word for each value, packed or not. Gives their new count, or -1."""
    while at < end:
        number, wire, start, at = _field(text, at, end)
        if number != 1 or wire not in (_SIZED, _FIXED32 if kind == _FLOATS else _VARINT):
            return -1
        if kind == _BYTES:
            if wire != _SIZED:
                return -1
            words[np.uint64(count)], count = start << 32 | at, count + 1
            continue
        while start < at:
            if kind == _FLOATS:
                words[np.uint64(count)], start = word_at(text, start) & _LOW_HALF, start + 4
            else:
                words[np.uint64(count)], start = _varint(text, start)
            count += 1
        if start > at:
            return -1
    return count


@inline
def _read_entry(text: U8, at: int, end: int, words: U64, first: int) -> tuple[int, int, int, int]:
    """Append a feature's values. Gives its name's span, its kind and the new count, or -1."""
    name_start, name_end, kind, count = at, at, 0, first
    while at < end:
        number, wire, start, at = _field(text, at, end)
        if wire != _SIZED or not 1 <= number <= 2:
            return 0, 0, 0, -1
        if number == 1:
            name_start, name_end = start, at
        while number == 2 and start < at:
            own, wire, low, start = _field(text, start, at)
            if wire != _SIZED or not _BYTES <= own <= _INTEGERS:
                return 0, 0, 0, -1
            # A list that comes again is added to, and one of another kind replaces it.
            kind, count = (
                own,
                _read_list(text, low, start, own, words, count if own == kind else first),
            )
            if count < 0:
                return 0, 0, 0, -1
    return name_start, name_end, kind, count


@jit
def _decode(
    text: U8, starts: I64, ends: I64, names: U64, kinds: I32, words: U64, ranges: I32, others: I32
) -> tuple[I32, int]:
    """Feature f of record r gets `words[range(*ranges[f, r])]`. `names` are hashes, which rise.

    A feature's kind is that of its first values. Gives each record's fault and its feature, and how
    many `others` have been filled with the span of a name that is not among `names`.
    """
    text, words = borrowed(text), borrowed(words)
    faults, count, other_count = np.zeros((len(starts), 2), np.int32), 0, 0
    own_kinds = np.zeros(len(names), np.int32)
    for row in range(len(starts)):
        at, end, field = starts[row], ends[row], 0
        fault = 0 if has_checksum(text, at, end) else _Fault.CHECKSUM.value
        own_kinds[:] = 0
        while at < end and not fault:
            number, wire, start, at = _field(text, at, end)
            if number != 1 or wire != _SIZED:
                is_sequence = number == 2 and wire == _SIZED
                fault = _Fault.SEQUENCE.value if is_sequence else _Fault.NO_EXAMPLE.value
            while start < at and not fault:
                number, wire, low, start = _field(text, start, at)
                stop = name_start = name_end = kind = -1
                if number == 1 and wire == _SIZED:
                    name_start, name_end, kind, stop = _read_entry(text, low, start, words, count)
                if stop < 0:
                    fault = _Fault.NO_EXAMPLE.value
                    break
                name = xxh64(text, name_start, name_end)
                field = int(np.searchsorted(names, name))
                if field < len(names) and names[field] == name:
                    ranges[field, row, 0], ranges[field, row, 1] = count, stop
                    own_kinds[field], count = kind * (stop > count), stop
                elif other_count < len(others):
                    others[other_count, 0], others[other_count, 1] = name_start, name_end
                    other_count += 1
        for own in range(len(names)):
            if not fault and own_kinds[own] and kinds[own] > 0 and own_kinds[own] != kinds[own]:
                fault, field = _Fault.OTHER_KIND.value, own
        for own in range(len(names)):
            if fault:
                ranges[own, row, 1] = ranges[own, row, 0]
            elif not kinds[own]:
                kinds[own] = own_kinds[own]
        faults[row, 0], faults[row, 1] = fault, field
    return faults, other_count


@jit
def _gather(text: U8, words: U64, ranges: I32, kind: int) -> tuple[I64, U64, U8]:
    """One feature's offsets and words. For bytes those are offsets too, into the third array."""
    offsets = np.zeros(len(ranges) + 1, np.int64)
    for row in range(len(ranges)):
        offsets[row + 1] = offsets[row] + ranges[row, 1] - ranges[row, 0]
    own, size = np.zeros(offsets[-1] + 1, np.uint64), 0
    for row in range(len(ranges)):
        for place in range(ranges[row, 1] - ranges[row, 0]):
            word = own[offsets[row] + place] = words[ranges[row, 0] + place]
            size += int(np.int64(word & _LOW_HALF) - np.int64(word >> np.uint64(32)))
    joined = np.empty(size if kind == _BYTES else 0, np.uint8)
    if kind == _BYTES:
        size = 0
        for place in range(len(own)):
            start, end = np.int64(own[place] >> np.uint64(32)), np.int64(own[place] & _LOW_HALF)
            copy_bytes(address_of(joined) + size, address_of(text) + start, end - start)
            own[place], size = size, size + int(end - start)
    return offsets, own, joined


@jit
def _hash_of(text: U8, size: int) -> np.uint64:
    return xxh64(text, 0, size)


class Decoder:
    """Some features of the records of one file."""

    def __init__(self, names: Sequence[str], awaited: Collection[str] = ()) -> None:
        """The `awaited` features get no column. Those that have had a value are in `met`."""
        names, self.met = [*names, *awaited], set[str]()
        spelled = {name: name.encode(errors="surrogateescape") for name in names}
        hashes = {name: int(_hash_of(padded(own), len(own))) for name, own in spelled.items()}
        self._names = sorted(names, key=hashes.__getitem__)
        self._hashes = np.array(sorted(hashes.values()), np.uint64)
        self._kinds = np.array([_ANY_KIND * (name in awaited) for name in self._names], np.int32)

    def _run(self, records: Records, others: I32) -> tuple[U64, I32, I32, int]:
        words = scratch(int((records.ends - records.starts).sum()) + 1, np.uint64)
        ranges = np.zeros((len(self._names), len(records.starts), 2), np.int32)
        return words, ranges, *_decode(*records, self._hashes, self._kinds, words, ranges, others)

    def other_names(self, records: Records) -> list[str]:
        """In the order in which they first come."""
        spans = scratch(2 * int((records.ends - records.starts).sum()), np.int32).reshape(-1, 2)
        found = spans[: self._run(records, spans)[-1]].tolist()
        names = dict.fromkeys(records.text[start:end].tobytes() for start, end in found)
        return [name.decode(errors="replace") for name in names]

    def batch(self, records: Records) -> tuple[Any, dict[int, tuple[str, str]]]:
        """A column of lists for each name, and for each bad record a name or none, and why."""
        words, ranges, faults, _ = self._run(records, np.empty((0, 2), np.int32))
        names, columns = [""], [pa.nulls(len(faults))]
        for name, own, kind in zip(self._names, ranges, self._kinds.tolist(), strict=True):
            if kind == _ANY_KIND:
                self.met.update([name] * bool(np.diff(own).any()))
                continue
            offsets, found, joined = _gather(records.text, words, own, kind)
            if kind == _BYTES:
                buffers = [None, pa.py_buffer(found), pa.py_buffer(joined)]
                values = pa.Array.from_buffers(pa.large_binary(), len(found) - 1, buffers)
            elif kind == _FLOATS:
                values = from_numpy(found[:-1].astype(np.uint32).view(np.float32), np.float32)
            else:
                values = from_numpy(found[:-1].view(np.int64), np.int64)
            names.append(name)
            columns.append(in_lists(values, offsets))
        bad = {row: self._explain(*faults[row]) for row in np.flatnonzero(faults[:, 0]).tolist()}
        return pa.RecordBatch.from_arrays(columns, names), bad

    def _explain(self, fault: int, field: int) -> tuple[str, str]:
        if fault != _Fault.OTHER_KIND:
            return "", _CAUSES[_Fault(fault)]
        return self._names[
            field
        ], f"in earlier records it holds {_KINDS[self._kinds[field]]}, but not here"


class Tfrecord(BatchFormat):
    options = ("pipe_command",)

    @classmethod
    def ranges(cls, spec: FormatSettings, file: File, chunk_bytes: int) -> list[Range]:
        """Only reading all that lies before it shows where a record begins."""
        return [(file.size_bytes, 0, None)]

    def read(self) -> Iterator[Parsed]:
        decoder, self._count = None, 0
        with contextlib.closing(read_records(self.chunk, self.spec.pipe_command)) as blocks:
            for block in blocks:
                if not decoder:
                    names = Decoder([]).other_names(block.part(slice(_HEAD_RECORDS)))
                    names = self.find_columns(names, are_all=False)
                    decoder = Decoder(names, set(self.awaited).difference(self.columns, names))
                    self.late = decoder.met
                for start in range(0, len(block.starts), self.rows_at_once):
                    yield self._parse(decoder, block.part(slice(start, start + self.rows_at_once)))

    def _parse(self, decoder: Decoder, records: Records) -> Parsed:
        batch, bad = decoder.batch(records)
        slots = {column_name(slot): slot.name for slot in reversed(self.wanted)}
        rejections = {row: Rejection(slots.get(name), cause) for row, (name, cause) in bad.items()}
        reader, batch = self.completed(batch)
        parsed = self.numbered(reader.convert(batch, rejections), lambda: self._count, "record")
        self._count += batch.num_rows
        return parsed

    def warm_up(self) -> None:
        super().warm_up()
        bounds, _ = _find_records(text := padded(b""), 0)
        has_checksum(text, 0, 0)
        Decoder(["name"]).batch(Records(text, bounds[:0], bounds[:0]))
