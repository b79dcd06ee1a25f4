"""Side tables: read whole from their files, or from the copy that a model has."""

import hashlib
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import InstanceOf

from slotrain._memory import size_text
from slotrain._native import U64
from slotrain._settings import validated
from slotrain._storage import Folder
from slotrain._urls import is_url
from slotrain.dataset.batch import Batch, concatenate
from slotrain.dataset.features.kernels import NO_ROW, index_of
from slotrain.dataset.formats import format_class
from slotrain.dataset.formats.base import Format, column_name
from slotrain.dataset.formats.lists import items_of
from slotrain.dataset.formats.scaling import Scaling
from slotrain.dataset.io.kinds import text_kind
from slotrain.dataset.io.lines import read_head
from slotrain.dataset.io.sources import Chunk, File, list_files
from slotrain.dataset.limits import SIDE_TABLE_BYTES_MAX
from slotrain.dataset.parsed import brief
from slotrain.dataset.slots import Layout, Slot, text_twin
from slotrain.dataset.spec import DataSpec, Join, Purpose
from slotrain.dataset.survey.sample import binary_format
from slotrain.errors import InputError

#: The slot, and the saved column, of a table's keys.
KEY = "_key"
_SPELLED_ROWS, _WORDS_MAX = 5000, 500


class Rows:
    """Some slots of a whole table, after their transforms. A missing number is still NaN."""

    def __init__(self, batch: Batch, words: Sequence[str]) -> None:
        """`words` spell the commonest keys, for showing them."""
        self.batch, self.words = batch, words
        self.index, self.repeat = index_of(batch[KEY].values)
        self._distinct: dict[str, U64] = {}

    def holds(self, slot: str, key: int) -> bool:
        if slot not in self._distinct:
            self._distinct[slot] = np.unique(self.batch[slot].values)
        keys = self._distinct[slot]
        return key in keys[np.searchsorted(keys, np.uint64(key)) :][:1].tolist()

    @property
    def size_bytes(self) -> int:
        return self.batch.size_bytes + self.index.nbytes

    @cached_property
    def stored(self) -> bytes:
        """As a Parquet file."""
        # A job on text files has no other need of pyarrow.
        from slotrain.dataset.features.stored import to_parquet

        return to_parquet(self.batch, KEY, self.words)


@dataclass(frozen=True)
class TableFiles:
    files: tuple[File, ...]
    #: How they are written. Its one slot is the key.
    spec: DataSpec
    prefix: str

    def names(self, sought: Collection[str]) -> Sequence[str]:
        """The first file's columns. Where rows name their own, any row may add a `sought` one."""
        names: list[str] = []
        for reader in self._readers(self.spec, "raw"):
            reader.awaited = missing = set(sought).difference(names)
            try:
                for _ in reader.read():
                    if reader.has_all_columns:
                        return reader.columns
                    found = missing.intersection(reader.columns) if names else reader.columns
                    names = list(dict.fromkeys([*names, *found, *sorted(reader.late)]))
            except InputError as error:
                if names:
                    raise
                raise InputError(
                    f"{error}\nA side table must name its columns, among them its key. If that is"
                    f" not {self.spec.slots[0].column}, give its name as `column`"
                ) from None
        if not names:
            raise InputError(f"{self.files[0].path} has no rows")
        return names

    def read(self, slots: Sequence[Slot]) -> Rows:
        own = [*self.spec.slots, *map(self._as_in_the_files, slots)]
        spec = self.spec.model_copy(update={"slots": tuple(own)})
        batches, scaling = [Batch.empty(spec.layout)], Scaling(Layout(slots).dense)
        for batch in self._batches(spec, "raw"):
            if np.isinf(batch.dense).any():
                # This purpose names the line, but would hide which numbers are missing.
                list(self._batches(spec, "train"))
            scaling.apply(batch.dense)
            batches.append(batch)
        rows = Rows(concatenate(batches), self._words(spec))
        if not rows.batch.rows:
            raise InputError(f"{self.files[0].path} has no row with a key")
        if rows.repeat != NO_ROW:
            raise self._repeated(int(rows.batch[KEY].values[rows.repeat]))
        return rows

    def _words(self, spec: DataSpec) -> list[str]:
        """From the table's first rows."""
        twins = tuple(text_twin(slot) for slot in spec.layout.sparse[1:] if not slot.makes_key)
        spec, words = spec.model_copy(update={"slots": (spec.slots[0], *twins)}), []
        for *_, batch in itertools.islice(self._parts(spec, "raw"), 1):
            for twin in twins:
                cells = batch[twin.name][:_SPELLED_ROWS]
                counts = Counter(
                    word for cell in cells for word in items_of(cell, twin.separator or "")
                )
                words += [word for word, _ in counts.most_common(_WORDS_MAX)]
        return words

    def _as_in_the_files(self, slot: Slot) -> Slot:
        weights = slot.weights and slot.weights.removeprefix(self.prefix)
        slot = replace(slot, column=column_name(slot).removeprefix(self.prefix), weights=weights)
        if slot.kind != "dense":
            return slot
        # A transform could make an infinite number finite.
        return replace(slot, transform=None, mean=None, std=None, clip=None)

    def _readers(self, spec: DataSpec, purpose: Purpose) -> Iterator[Format]:
        for file in self.files:
            chunk = Chunk(file.path, 0, file.size_bytes, file=file)
            yield format_class(spec.format)(spec, chunk, purpose)

    def _parts(self, spec: DataSpec, purpose: Purpose) -> Iterator[tuple[str, int, Batch]]:
        """Each with its file, and the rows before it there."""
        for reader in self._readers(spec, purpose):
            rows = 0
            for part in reader.read():
                if part.rejected:
                    raise InputError(str(part.rejected[0]))
                yield reader.chunk.path, rows, part.batch
                rows += part.batch.rows

    def _batches(self, spec: DataSpec, purpose: Purpose) -> Iterator[Batch]:
        size_bytes = 0
        for path, before, batch in self._parts(spec, purpose):
            texts = (sum(map(len, ids)) for ids in batch.extras.values())
            size_bytes += batch.size_bytes + sum(texts)
            if size_bytes > SIDE_TABLE_BYTES_MAX:
                raise InputError(
                    f"{path}: parsed, the side table is over the limit of"
                    f" {size_text(SIDE_TABLE_BYTES_MAX)}; use fewer of its columns, or put them"
                    " into the training files"
                )
            counts = np.diff(batch[KEY].offsets)
            for row in np.flatnonzero(counts > 1)[:1]:
                raise InputError(f"{path}, row {before + row + 1}: its key is a list")
            # A row with no key can match nothing.
            yield batch if counts.all() else batch.take(np.flatnonzero(counts))

    def _repeated(self, key: int) -> InputError:
        (slot,) = self.spec.slots
        spec = self.spec.model_copy(
            update={"slots": (slot, Slot("text", "id", column=slot.column))}
        )
        places: list[str] = []
        for path, before, batch in self._parts(spec, "raw"):
            keys, offsets = batch[KEY]
            for row in np.searchsorted(offsets, np.flatnonzero(keys == key)[:2], "right") - 1:
                places.append(f"{path}, row {before + row + 1}")
                text = batch["text"][row]
            if len(places) > 1:
                break
        return InputError(
            f"{places[1]}: {slot.column} is {brief(text)} again, as in {places[0]};"
            " a side table has one row for each key"
        )


@dataclass(frozen=True)
class SavedTable:
    """What `Rows.stored` gave. Models that have the same one share its rows in memory."""

    checksum: str
    folder: Folder = field(compare=False)
    name: str = field(compare=False)

    def read(self, slots: Sequence[Slot]) -> Rows:
        from slotrain.dataset.features.stored import from_parquet

        content = self.folder.read(self.name)
        if hashlib.sha256(content.data).hexdigest() != self.checksum:
            raise InputError(
                f"{self.folder}/{self.name} is damaged or cut off: its checksum differs"
            )
        return Rows(*from_parquet(content, [Slot(KEY, "sparse"), *slots]))


class _Holder:
    """It is pickled empty: only a process that parses needs the rows, and reads them itself."""

    rows: Rows | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


_in_use: weakref.WeakValueDictionary[Hashable, Rows] = weakref.WeakValueDictionary()
_loading = threading.Lock()


class SideTable(Join):
    """A join whose table has been found. It is saved as the `Join` that it is."""

    #: The columns that it gives and the job names, with their prefix.
    columns: frozenset[str]
    #: Its others, for a message about a misspelt one.
    unnamed: frozenset[str] = frozenset()
    origin: InstanceOf[TableFiles] | InstanceOf[SavedTable]
    holder: InstanceOf[_Holder]

    @classmethod
    def of(
        cls,
        join: Join,
        columns: Iterable[str],
        origin: TableFiles | SavedTable,
        unnamed: Iterable[str] = (),
    ) -> Self:
        # A URL may hold secrets.
        settings = dict(join) | {"path": str(Folder(join.path)) if is_url(join.path) else join.path}
        own = {
            "columns": frozenset(columns),
            "unnamed": frozenset(unnamed),
            "origin": origin,
            "holder": _Holder(),
        }
        table: Self = cls.model_construct(**settings | own)
        return table

    def rows(self, slots: tuple[Slot, ...]) -> Rows:
        """They are read once, and kept until other slots are asked for."""
        # Rows that are here must not wait for those of a predictor's next model.
        if (rows := _in_use.get(key := (self.origin, slots))) is None:
            with _loading:
                rows = _in_use[key] = _in_use.get(key) or self.origin.read(slots)
        self.holder.rows = rows
        return rows


def opened(spec: DataSpec) -> DataSpec:
    """The spec with each join as a `SideTable`."""
    if all(isinstance(join, SideTable) for join in spec.join):
        return spec
    named, tables = spec.named_columns(), list[SideTable]()
    for number, join in enumerate(spec.join):
        try:
            origin = _files_of(spec, join)
            prefixed = [name for name in named if name.startswith(join.prefix)]
            names = origin.names([name.removeprefix(join.prefix) for name in prefixed])
        except InputError as error:
            raise InputError(f"data.join.{number}: {error}") from None
        columns = {join.prefix + name for name in names if name != origin.spec.slots[0].column}
        # What finds a table's row cannot come from that table, nor from a later one.
        columns -= {spec.column_of(earlier.key) for earlier in spec.join[: number + 1]}
        for other in tables:
            for column in sorted(other.columns & columns):
                raise InputError(
                    f"data.join.{number}: {join.path} and {other.path} both have a column"
                    f" {brief(column)}; give one of them a `prefix`"
                )
        tables.append(SideTable.of(join, columns & named, origin, columns - named))
    return spec.model_copy(update={"join": tuple(tables)})


def side_files(spec: DataSpec) -> list[File]:
    """Those that an opened spec's tables are read from."""
    origins = (join.origin for join in spec.join if isinstance(join, SideTable))
    return [file for own in origins if isinstance(own, TableFiles) for file in own.files]


def _files_of(spec: DataSpec, join: Join) -> TableFiles:
    files = list_files(join.path)
    settings = join.model_dump(exclude={"path", "key", "column", "prefix"}, exclude_defaults=True)
    settings["format"] = name = join.format or _format_of(max(files, key=lambda f: f.size_bytes))
    if not format_class(name).has_names:
        raise InputError(f"a side table needs named columns, and the {name} format has none")
    key = Slot(KEY, "sparse", column=join.column or spec.column_of(join.key))
    settings |= {"slots": (key,), "padding_key": spec.padding_key}
    return TableFiles(tuple(files), validated(DataSpec, settings), join.prefix)


def _format_of(file: File) -> str:
    """The CSV reader refuses text of any other kind, and says what it seems to be."""
    if name := binary_format(file):
        return name
    head = read_head(Chunk(file.path, 0, file.size_bytes), 1)
    kind = text_kind(head.decoded(0)) if len(head) else None
    return (kind and kind.format) or "csv"
