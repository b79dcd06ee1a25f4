"""Batches for GPU places."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from slotrain._native.cuda.device import suit_driver
from slotrain.dataset.batch import Batch, Ragged
from slotrain.errors import InputError

log = logging.getLogger(__name__)

_Batch = TypeVar("_Batch", bound=Batch)


@dataclasses.dataclass(frozen=True, slots=True)
class GpuBatch(Batch):
    """A slot of numbers is copied to the GPU when it is asked for, and is a CuPy array."""

    gpu: int = 0

    def __getitem__(self, name: str) -> Any:
        import cupy

        column = Batch.__getitem__(self, name)
        is_ragged = isinstance(column, Ragged)
        if (column.values if is_ragged else column).dtype.kind not in "biuf":
            return column
        with cupy.cuda.Device(self.gpu):
            return Ragged(*map(cupy.asarray, column)) if is_ragged else cupy.asarray(column)


def gpu_of(place: str) -> int | None:
    kind, _, number = place.partition(":")
    return int(number or 0) if kind == "gpu" else None


def on_host(batch: Batch) -> Batch:
    return _as(Batch, batch) if isinstance(batch, GpuBatch) else batch


def delivery(places: Sequence[str]) -> Callable[[list[Batch]], list[Batch]]:
    """What turns a step's batches into those of its places."""
    gpus = [gpu_of(place) for place in places]
    if set(gpus) == {None}:
        return list
    if not (count := _count_gpus()):
        log.warning("CuPy or a GPU is missing, so the batches of gpu places hold NumPy arrays")
        return list
    if (last := max(gpu or 0 for gpu in gpus)) >= count:
        raise InputError(f"there is no gpu:{last}; the last is gpu:{count - 1}")
    return lambda step: [
        batch if gpu is None else _as(GpuBatch, batch, gpu=gpu)
        for batch, gpu in zip(step, gpus, strict=True)
    ]


def _as(kind: type[_Batch], batch: Batch, **more: Any) -> _Batch:
    return kind(*(getattr(batch, field.name) for field in dataclasses.fields(Batch)), **more)


def _count_gpus() -> int:
    suit_driver()
    try:
        import cupy
    except ImportError:
        return 0
    return int(cupy.cuda.runtime.getDeviceCount()) if cupy.cuda.is_available() else 0
