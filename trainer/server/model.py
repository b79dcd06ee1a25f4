"""One version of the model, as requests use it."""

import bisect
import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pyarrow as pa
from numpy.typing import NDArray

from slotrain._native import U64
from slotrain.dataset.slots import Slot
from slotrain.errors import InputError
from slotrain.trainer.server.limits import CONTEXT_TIMES_ROWS_MAX, RefusalError
from slotrain.trainer.serving.predictor import Predictor
from slotrain.trainer.serving.python_values import arrays_of

Fetch = tuple[str, ...] | None


class ServedModel(Predictor):
    """It is never updated in place, so its scores and its steps always belong together."""

    #: When its manifest was written, in Unix seconds.
    written: float

    @classmethod
    def opened(cls, path: str, written: float, base: Self | None) -> Self:
        """With a `base`, the path is that of its delta."""
        model = copy.copy(base) if base else cls(path)
        if base:
            model.update(path)
        model.written = written
        return model

    @property
    def slots(self) -> dict[str, list[Slot]]:
        """For each name that a request may give, the slots that read it."""
        return self._version.reader(None)._names.slots

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Those that have a name to be fetched by, with their shapes in one row."""
        graph = self._version.model.saved.description.graph
        named = ((name, graph.nodes[index]) for name, index in graph.names.items())
        return {name: node.shape for name, node in named if node.per_row}

    def takes_keys(self, name: str) -> bool:
        """Whether the values under a name, which may be a slot's, are keys as they come."""
        named = (slot for own in self.slots.values() for slot in own if slot.name == name)
        return any(slot.holds_keys and not slot.makes_key for slot in self.slots.get(name, named))

    def new_key_counts(self) -> tuple[tuple[str, ...], U64]:
        return self._version.model.unknown_keys.news()

    def rows_of(self, columns: Mapping[str, Any], count: int, fetch: Fetch) -> Any:
        """Columns of JSON's values, as `predict` would read the same values in dicts."""
        makers, spec = self._version.reader(fetch)._makers, self._version.model.spec
        read = [name for name in columns if name in makers]
        others = columns.keys() - read
        # Only dicts can give a value under its slot's name, or inside an object.
        is_plain = not others or not (
            others.intersection(slot.name for slot in spec.slots if slot.column in makers)
            or any(name.startswith(f"{other}.") for name in makers for other in others)
        )
        if is_plain:
            with contextlib.suppress(InputError):  # Among dicts, the fault's row can be found.
                arrays = arrays_of([makers[name] for name in read], [columns[n] for n in read])
                unread = [pa.nulls(count)] * len(others)
                return pa.RecordBatch.from_arrays([*arrays, *unread], [*read, *others])
        lists = (own if isinstance(own, list) else own.tolist() for own in columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]

    def results(self, rows: Any, context: Mapping[str, Any], fetch: Fetch) -> Any:
        """As `predict`. Where that can name only a fault's slot, this finds the row."""

        def fails(some: Any) -> bool:
            try:
                self.predict(some, context=context, fetch=fetch)
            except InputError:
                return True
            return False

        if (size := len(repr(context))) * len(rows) > CONTEXT_TIMES_ROWS_MAX:
            raise RefusalError(
                413,
                f"the context's {size:,} characters times {len(rows):,} rows are more than"
                f" {CONTEXT_TIMES_ROWS_MAX:,}",
            )
        try:
            return self.predict(rows, context=context, fetch=fetch)
        except InputError as error:
            if not str(error).startswith("slot "):
                raise
            rows = rows if isinstance(rows, list) else rows.to_pylist()
            if not rows or fails([dict.fromkeys(rows[0])]) or not fails(rows):
                raise
            row = bisect.bisect(range(len(rows)), False, key=lambda at: fails(rows[: at + 1]))
            self.new_key_counts()  # Those of the search are no traffic.
            raise InputError(f"row {row}, {error}") from None

    def named_results(
        self, rows: Any, context: Mapping[str, Any], names: Sequence[str]
    ) -> dict[str, NDArray[Any]]:
        """Each name is one of `outputs`, or one that `fetch` takes."""
        outputs = self.outputs
        if list(names) == outputs:
            scores = self.results(rows, context, None).reshape(-1, len(outputs))
            return dict(zip(outputs, scores.T, strict=True))
        # `fetch` knows a label's classes only together, under the name of its score.
        model = self._version.model
        classes = {
            column: (score, place)
            for score, label in (model.outputs.items() if outputs else ())
            if label.classes
            for place, column in enumerate(model.columns([score]))
        }
        sources = {name: classes.get(name, (name, slice(None))) for name in names}
        found = self.results(rows, context, tuple(source for source, _ in sources.values()))
        return {name: found[source][..., place] for name, (source, place) in sources.items()}
