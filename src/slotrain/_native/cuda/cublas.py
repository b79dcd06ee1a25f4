"""Matrix products by cuBLASLt. The back end's only calls of it are here."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

#: What NVIDIA recommends for Hopper. The choice of an algorithm depends on it, so it is fixed.
WORKSPACE_BYTES = 32 << 20
#: Of library_types.h and cublas_api.h.
_R_32F, _R_16BF, _COMPUTE_32F = 0, 14, 68
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class Operand(NamedTuple):
    """A C-contiguous matrix of bf16 or fp32, or the first of a stack of them."""

    address: int
    rows: int
    columns: int
    item_bytes: int

    @property
    def alignment_bytes(self) -> int:
        """What the start of every row is a multiple of."""
        bits = self.address | self.columns * self.item_bytes | 256
        return bits & -bits


class Gemm(NamedTuple):
    """out = relu(a @ b + bias), with sums in fp32."""

    out: Operand
    a: Operand
    b: Operand
    #: The address of a row of `out`'s type, or 0.
    bias: int
    turn_a: bool
    turn_b: bool
    relu: bool
    matrices: int


@functools.cache
def _handle(lt: Any, gpu: int) -> int:
    """It lasts as long as the process, since its end would wait for the whole device."""
    return int(lt.create())


class Cublas:
    """Use it only while its GPU is the current one."""

    def __init__(self, lt: Any, gpu: int, stream: int, workspace: int) -> None:
        self._lt, self._handle = lt, _handle(lt, gpu)
        self._place = workspace, WORKSPACE_BYTES, stream

    def prepare(self, gemm: Gemm, made: contextlib.ExitStack) -> Callable[[], None]:
        """A call that queues the product, and is valid until `made` is closed."""
        lt = self._lt
        # The library reads by columns, so it sees each matrix transposed: out' = b' @ a'.
        # Its own order by rows would rule out the epilogues.
        first, second, out = operands = gemm.b, gemm.a, gemm.out
        epilogue = gemm.relu * lt.Epilogue.RELU | bool(gemm.bias) * lt.Epilogue.BIAS
        operation = lt.matmul_desc_create(_COMPUTE_32F, _R_32F)
        made.callback(lt.matmul_desc_destroy, operation)
        _set(
            functools.partial(lt.matmul_desc_set_attribute, operation),
            lt.MatmulDescAttribute,
            TRANSA=np.int32(gemm.turn_b),
            TRANSB=np.int32(gemm.turn_a),
            EPILOGUE=np.uint32(epilogue or lt.Epilogue.DEFAULT),
            BIAS_POINTER=np.uint64(gemm.bias),
        )
        a, b, d = (self._layout(one, gemm.matrices, made) for one in operands)
        preference = lt.matmul_preference_create()
        made.callback(lt.matmul_preference_destroy, preference)
        _set(
            functools.partial(lt.matmul_preference_set_attribute, preference),
            lt.MatmulPreferenceAttribute,
            MAX_WORKSPACE_BYTES=np.uint64(WORKSPACE_BYTES),
            # The other schemes round the parts of a long sum to the output's type.
            REDUCTION_SCHEME_MASK=np.uint32(lt.ReductionScheme.COMPUTE_TYPE),
            MIN_ALIGNMENT_A_BYTES=np.uint32(first.alignment_bytes),
            MIN_ALIGNMENT_B_BYTES=np.uint32(second.alignment_bytes),
            MIN_ALIGNMENT_C_BYTES=np.uint32(out.alignment_bytes),
            MIN_ALIGNMENT_D_BYTES=np.uint32(out.alignment_bytes),
        )
        # The first suggestion, and not the fastest in a trial, so that a rerun adds alike.
        best, found = lt.MatmulHeuristicResult(), np.zeros(1, np.int32)
        lt.matmul_algo_get_heuristic(
            self._handle, operation, a, b, d, d, preference, 1, best.ptr, found.ctypes.data
        )
        if not found[0]:
            raise RuntimeError(f"cuBLASLt has no algorithm for {gemm}")
        factors = _ONE.ctypes.data, first.address, a, second.address, b
        results = _ZERO.ctypes.data, out.address, d, out.address, d
        # A suggestion begins with its algorithm.
        return lambda: lt.matmul(
            self._handle, operation, *factors, *results, best.ptr, *self._place
        )

    def _layout(self, one: Operand, matrices: int, made: contextlib.ExitStack) -> int:
        lt, kind = self._lt, _R_16BF if one.item_bytes == 2 else _R_32F
        layout: int = lt.matrix_layout_create(kind, one.columns, one.rows, one.columns)
        made.callback(lt.matrix_layout_destroy, layout)
        if matrices > 1:
            _set(
                functools.partial(lt.matrix_layout_set_attribute, layout),
                lt.MatrixLayoutAttribute,
                BATCH_COUNT=np.int32(matrices),
                STRIDED_BATCH_OFFSET=np.int64(one.rows * one.columns),
            )
        return layout


def _set(setter: Callable[[int, int, int], None], attributes: Any, **values: np.generic) -> None:
    for name, value in values.items():
        held = np.array(value)
        setter(attributes[name], held.ctypes.data, held.nbytes)
