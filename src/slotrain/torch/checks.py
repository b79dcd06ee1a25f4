"""The two checks that read a whole array in every step. Each does its work in the same sweep."""

import numpy as np
from numba import types

from slotrain._native import F32, I32, I64, jit
from slotrain.pserver.table.checks import pinned, read_only

#: Optimizers add up squares in float32, which a greater gradient could make infinite.
GRADIENT_MAX = np.float32(1e15)


@jit
def narrow_offsets(given: I64, keys: int, offsets: I32) -> bool:
    """Copy them, and say whether they rise from 0 to `keys`. There is at least one."""
    falls = False
    for i in range(len(given) - 1):
        falls |= given[i + 1] < given[i]
    for i in range(len(given)):
        offsets[i] = given[i]
    return bool(not falls and given[0] == 0 and given[-1] == keys)


@jit
def scale_gradients(floats: F32, factor: np.float32) -> bool:
    """Multiply them, and say whether all are then numbers under `GRADIENT_MAX` in size."""
    are_sound = True
    for i in range(len(floats)):
        floats[i] = scaled = floats[i] * factor
        are_sound &= abs(scaled) < GRADIENT_MAX
    return are_sound


def load_checks() -> None:
    pinned(narrow_offsets, read_only(types.int64), types.int64, types.int32[::1])
    pinned(scale_gradients, types.float32[::1], types.float32)
