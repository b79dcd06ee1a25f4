"""A call's tensors, checked and brought into one form before any kernel sees them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotrain._native import I32, I64, U64
from slotrain.dataset.batch import VALUES_MAX
from slotrain.errors import InputError
from slotrain.torch.checks import narrow_offsets

_WHOLE = torch.int64, torch.uint64, torch.int32, torch.uint32, torch.int16, torch.int8, torch.uint8


class Bags(NamedTuple):
    """With i = feature * rows + row, a bag is `keys[offsets[i]:offsets[i + 1]]`."""

    #: They may be the caller's memory, so only the forward pass reads them.
    keys: U64
    offsets: I32
    rows: int
    #: One for each key, on the CPU. Gradients flow back through it.
    weights: Tensor | None


class BagFormat(NamedTuple):
    features: int
    include_last_offset: bool
    padding_idx: int | None

    def read(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Bags:
        _check_whole("input", input)
        if input.numel() > VALUES_MAX:
            raise InputError(f"input has {input.numel():,} keys; the most is {VALUES_MAX:,}")
        if weights is not None:
            if not (isinstance(weights, Tensor) and weights.is_floating_point()):
                raise InputError("per_sample_weights must be a tensor of floats")
            if weights.shape != input.shape:
                raise InputError(
                    f"per_sample_weights has the shape {list(weights.shape)},"
                    f" but input has {list(input.shape)}"
                )
        if offsets is None:
            shape = self._block_shape(input)
            bounds = np.arange(shape[0] * shape[1] + 1, dtype=np.int32) * shape[2]
            input = input.reshape(shape).transpose(0, 1)
            weights = None if weights is None else weights.reshape(shape).transpose(0, 1)
        else:
            bounds = self._bounds(input, offsets)
        keys = _int64s(input).view(np.uint64)
        if weights is not None:
            weights = weights.to("cpu", torch.float32).contiguous().flatten()
        if self.padding_idx is not None:
            kept = keys != np.uint64(self.padding_idx % 2**64)
            keys, bounds = keys[kept], np.append(0, kept.cumsum())[bounds].astype(np.int32)
            weights = None if weights is None else weights[torch.from_numpy(kept)]
        return Bags(keys, bounds, (len(bounds) - 1) // self.features, weights)

    def _block_shape(self, input: Tensor) -> tuple[int, int, int]:
        """Rows, features, and the keys in a bag."""
        count = self.features
        match tuple(input.shape):
            case (rows, length) if count == 1:
                return rows, 1, length
            case (rows, features) if features == count:
                return rows, count, 1
            case (rows, features, length) if features == count:
                return rows, count, length
        wanted = "[rows, keys]" if count == 1 else f"[rows, {count}] or [rows, {count}, keys]"
        raise InputError(f"without offsets, input must be {wanted}, not {list(input.shape)}")

    def _bounds(self, input: Tensor, offsets: Tensor) -> I32:
        _check_whole("offsets", offsets)
        if input.ndim != 1 or offsets.ndim != 1:
            raise InputError(
                f"input and offsets must be 1-D, not {list(input.shape)} and {list(offsets.shape)}"
            )
        bounds = _int64s(offsets)
        if not self.include_last_offset:
            bounds = np.append(bounds, len(input))
        if not len(bounds) or (len(bounds) - 1) % self.features:
            raise InputError(
                f"with include_last_offset={self.include_last_offset} there must be rows *"
                f" {self.features}{' + 1' * self.include_last_offset} offsets, not {len(offsets)}"
            )
        narrow = np.empty(len(bounds), np.int32)
        if not narrow_offsets(bounds, input.numel(), narrow):
            end = "to" if self.include_last_offset else "to at most"
            raise InputError(f"offsets must rise from 0 {end} the {len(input)} keys of input")
        return narrow


def _int64s(given: Tensor) -> I64:
    return np.ascontiguousarray(given.numpy(force=True), np.int64).ravel()


def _check_whole(name: str, given: object) -> None:
    kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
    if kind not in _WHOLE:
        raise InputError(f"{name} must be a tensor of whole numbers, such as int64, not {kind}")
