"""Scoring inside a caller's own process."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, overload

from numpy.typing import NDArray

from slotrain._native import F64
from slotrain.trainer.network.saved import SavedModel
from slotrain.trainer.serving.version import Version


class Predictor:
    """Scores raw rows with a saved model. Any number of threads may share one.

    `model` is the path or URL of a model, a delta, a checkpoint or a run's output.
    """

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._version = Version(SavedModel(model), None)
        self._updating = threading.Lock()

    @property
    def inputs(self) -> list[str]:
        """The names that each row must have."""
        return list(dict.fromkeys(self._version.reader(None).names))

    @property
    def outputs(self) -> list[str]:
        """The names of the scores, as in the header that `slotrain predict` writes."""
        return list(self._version.columns)

    @property
    def steps(self) -> int:
        """The training steps behind the model in use."""
        return self._version.model.saved.steps

    @property
    def unmatched_keys(self) -> int:
        """The keys for which a side table had no row, since the last `update`."""
        return self._version.unmatched.count

    @overload
    def predict(
        self, rows: Any, *, context: Mapping[str, Any] | None = None, fetch: None = None
    ) -> F64: ...

    @overload
    def predict(
        self, rows: Any, *, context: Mapping[str, Any] | None = None, fetch: Sequence[str]
    ) -> dict[str, NDArray[Any]]: ...

    def predict(
        self,
        rows: Any,
        *,
        context: Mapping[str, Any] | None = None,
        fetch: Sequence[str] | None = None,
    ) -> F64 | dict[str, NDArray[Any]]:
        """Score a list of dicts, one dict, an Arrow table, or a pandas or Polars data frame.

        The result has a score for each row, or is [rows, outputs] where there are several outputs.
        A bad row is an `InputError`, which names it by its place from 0.

        The values in `context` hold for every row. With `fetch`, the result is a dict of those
        named tensors and scores, and the rows need only the slots that they depend on.
        """
        if fetch is None:
            return self._version.scores(rows, context)
        return self._version.fetch(rows, context, fetch)

    def update(self, model: str | os.PathLike[str]) -> None:
        """Move on to a delta of the model in use, or to any full model.

        Calls in progress finish with the old model. After an `InputError` it stays in use.
        """
        with self._updating:
            self._version = Version(SavedModel(model), self._version.model)
