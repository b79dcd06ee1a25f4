"""The product of two tensors' last two axes. `tensor.py` traces it, as `@`."""

from collections.abc import Sequence
from dataclasses import dataclass

from slotrain._native import address_of
from slotrain.trainer.cpu.small_matrices import multiply, transpose_into
from slotrain.trainer.cpu.vectors import FLOAT_BYTES
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, Matrix, kernel
from slotrain.trainer.ops.fc import A_TRANSPOSED, B_TRANSPOSED, emit_matmul


def _products_twin(
    out: Matrix, a: Matrix, b: Matrix, _: Floats, rows: int, depth: int, flags: int
) -> None:
    count, columns = len(out) // rows, out.shape[1]
    left = a.reshape(count, *((depth, rows) if flags & A_TRANSPOSED else (rows, depth)))
    right = b.reshape(count, *((columns, depth) if flags & B_TRANSPOSED else (depth, columns)))
    left = left.mT if flags & A_TRANSPOSED else left
    out[:] = (left @ (right.mT if flags & B_TRANSPOSED else right)).reshape(out.shape)


@kernel(_products_twin)
def batched_matmul(
    out: Matrix, a: Matrix, b: Matrix, scratch: Floats, rows: int, depth: int, flags: int
) -> None:
    """Each matrix is a stack of smaller ones, and each of `out` has `rows` rows."""
    columns = out.shape[1]
    for number in range(len(out) // rows):
        target = address_of(out) + number * rows * columns * FLOAT_BYTES, columns
        left = address_of(a) + number * rows * depth * FLOAT_BYTES, a.shape[1]
        right = address_of(b) + number * depth * columns * FLOAT_BYTES, b.shape[1]
        if flags & B_TRANSPOSED:
            transpose_into((address_of(scratch), columns), right, columns, depth)
            right = address_of(scratch), columns
        multiply(target, left, flags & A_TRANSPOSED, right, (rows, columns, depth))


@dataclass(frozen=True)
class Matmul(Op):
    """The second input is one matrix without rows, or else has the first's leading axes."""

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        a, b = inputs
        depth, columns = b.shape[-2:]
        left, right = a.data.with_columns(depth), b.data.with_columns(columns)
        is_shared = len(b.shape) == 2 and not b.data.per_row
        rows = 0 if is_shared else a.shape[-2]
        scratch = Buffer(1, depth * columns)

        def product(out: Buffer, a: Buffer, b: Buffer, rows: int, depth: int, flags: int) -> None:
            if is_shared:
                emit_matmul(plan, out, a, b, flags)
            else:
                plan.call(batched_matmul, out, a, b, scratch, rows, depth, flags)

        product(out.data.with_columns(columns), left, right, rows, depth, 0)

        def backward(gradient: Buffer) -> None:
            gradient = gradient.with_columns(columns)
            if a.trained:
                back = plan.gradient_for(a).with_columns(depth)
                product(back, gradient, right, rows, columns, B_TRANSPOSED)
            if b.trained:
                back = plan.gradient_for(b).with_columns(columns)
                product(back, left, gradient, depth, rows, A_TRANSPOSED)

        return backward
