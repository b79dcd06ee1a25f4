"""The fully connected layer for weights that no longer change, and so are packed only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from slotrain._native import F32
from slotrain.trainer.cpu.gemm import BLOCK_DEPTH, PANEL, SCRATCH_FLOATS, packed_gemm
from slotrain.trainer.cpu.program import aligned_zeros
from slotrain.trainer.cpu.sparse_gemm import DEPTH, LINE, packed_sparse_gemm
from slotrain.trainer.graph.calls import Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, Matrix, kernel


def _panels(weight: F32, width: int, depth: int) -> F32:
    """Each `depth` rows become panels of `width` columns, the last one padded with zeros."""
    padded = np.pad(weight, [(0, 0), (0, -weight.shape[1] % width)])
    packed = aligned_zeros(padded.size).reshape(padded.shape)
    for top in range(0, len(weight), depth):
        block = padded[top : top + depth]
        by_panel = block.reshape(len(block), -1, width).swapaxes(0, 1)
        packed[top : top + depth].reshape(by_panel.shape)[:] = by_panel
    return packed


def _twin(
    out: Matrix, x: Matrix, tiles: Matrix, _: Matrix, bias: Floats, __: Floats, relu: int
) -> None:
    blocks = np.split(tiles, range(BLOCK_DEPTH, len(tiles), BLOCK_DEPTH))
    weight = np.vstack([np.hstack(list(one.reshape(-1, len(one), PANEL))) for one in blocks])
    product = x @ weight[:, : out.shape[1]] + bias
    out[:] = np.maximum(product, 0) if relu else product


@kernel(_twin)
def matmul_packed(
    out: Matrix, x: Matrix, tiles: Matrix, lines: Matrix, bias: Floats, scratch: Floats, relu: int
) -> None:
    """It gives the same bits as `matmul`. `lines` may be empty."""
    if not (len(lines) and packed_sparse_gemm(out, x, lines, bias, scratch, 0, 0, relu)):
        packed_gemm(out, x, tiles, bias, scratch, 0, 0, relu)


@dataclass(frozen=True, eq=False)
class PackedFc(Op, saved=False):
    """Its inputs are the rows and the bias."""

    relu: bool
    #: The weight for the dense product, and for the one that skips zeros.
    tiles: F32
    lines: F32

    @classmethod
    def of(cls, weight: F32, relu: bool) -> Self:
        may_skip = len(weight) >= DEPTH and weight.shape[1] > LINE // 2
        lines = _panels(weight, LINE, len(weight)) if may_skip else weight[:0]
        return cls(relu, _panels(weight, PANEL, BLOCK_DEPTH), lines)

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        x, bias = inputs
        tiles, lines = Buffer(*self.tiles.shape), Buffer(*self.lines.shape)
        plan.constants |= {tiles: self.tiles, lines: self.lines}
        rows, result = x.data.with_columns(x.shape[-1]), out.data.with_columns(out.shape[-1])
        scratch = plan.scratch("matmul", SCRATCH_FLOATS)
        plan.call(matmul_packed, result, rows, tiles, lines, bias.data, scratch, self.relu)
