import itertools
import subprocess
import sys
from pathlib import Path

import llvmlite.binding
import numba
import numpy as np
import pytest

from slotrain.dataset.slots import Layout, Slot
from slotrain.trainer.cpu.gemm import SCRATCH_FLOATS, gemm
from slotrain.trainer.cpu.program import Program
from slotrain.trainer.cpu.sparse_gemm import sparse_gemm
from slotrain.trainer.graph.calls import Buffer, Draft, Value
from slotrain.trainer.nn import fc
from slotrain.trainer.ops.fc import RELU, emit_matmul
from slotrain.trainer.ops.packed_fc import PackedFc
from tests.support.assembly import as_processor, assembly_of, inner_loops, spills
from tests.support.ops import check_op, run_twins

LABEL = Slot("label", "label")
AVX2 = "haswell", "+avx,+avx2,+fma"
needs_avx2 = pytest.mark.skipif(
    not llvmlite.binding.get_host_cpu_features().get("avx2"), reason="needs an x86 with AVX2"
)
#: Runs a file's other tests, once it is sure of the lanes and the registers.
NARROWER = """
import sys, pytest
from slotrain.trainer.cpu.vectors import LANES, REGISTERS
assert f"{LANES} x {REGISTERS}" == sys.argv[2]
sys.exit(pytest.main(["-q", sys.argv[1], "-k", "not narrower"]))
"""


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize(("inputs", "units"), [(1, 1), (5, 33), (49, 65), (221, 97), (530, 300)])
def test_fc(inputs, units, activation):
    slots = [LABEL, Slot("x", "dense", 3)]
    check_op(lambda x: fc(fc(x.dense, inputs), units, activation), slots)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("inputs", "units"), [(1, 1), (49, 65), (64, 200), (221, 97), (1100, 300)])
def test_packed_weights_give_the_same_bits(inputs, units, relu):
    random = np.random.default_rng(0)
    weight, bias = (random.normal(size=(n, units)).astype(np.float32) for n in (inputs, 1))
    calls = Draft(Layout([]), training=False, bf16=False)
    x, right, start = Buffer(1, inputs, per_row=True), Buffer(inputs, units), Buffer(1, units)
    packed, plain = (Buffer(1, units, per_row=True) for _ in range(2))
    values = Value(packed, (units,), False), Value(x, (inputs,), False), Value(start, (), False)
    PackedFc.of(weight, relu).emit(calls, values[0], values[1:])
    emit_matmul(calls, plain, x, right, RELU * relu, start)
    calls.constants |= {right: weight, start: bias}
    program = Program(calls)
    for rows, density in itertools.product((1, 7, 130, 600), (0.2, 1)):
        program.set_rows(rows)
        given = random.normal(size=(rows, inputs)) * (random.random((rows, inputs)) < density)
        program.array(x)[:] = given
        program.run()
        assert np.array_equal(program.array(packed), program.array(plain))
        twin = run_twins(calls, {x: given}, rows)(packed)
        np.testing.assert_allclose(program.array(packed), twin, 1e-4, 1e-3)


def test_more_rows_than_one_block_of_the_weight_gradient():
    check_op(lambda x: fc(x.dense, 300), [LABEL, Slot("x", "dense", 50)], row_counts=(1100, 3))


def test_fc_acts_on_the_last_axis():
    slots = [LABEL, Slot("a", "sparse"), Slot("b", "sparse")]
    check_op(lambda x: fc(x.embed("e", 5), 3, "relu"), slots)


def test_layers_of_one_name_share_parameters():
    slots = [LABEL, Slot("x", "dense", 4)]
    check_op(lambda x: fc(fc(x.dense, 4, name="twice"), 4, name="twice"), slots)


@needs_avx2
@pytest.mark.parametrize(
    ("processor", "vectors"),
    [
        (AVX2, "8 x 16"),
        (("x86-64", "+sse2"), "4 x 16"),
        # LLVM ignores a foreign feature, so this runs the tiles that we choose for NEON.
        pytest.param(("x86-64", "+sse2,+neon"), "4 x 32", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize(
    "name", ["fc", *(pytest.param(n, marks=pytest.mark.long) for n in ("transformer", "ranking"))]
)
def test_narrower_vectors(name, processor, vectors):
    file = Path(__file__).with_name(f"test_{name}.py")
    command = [sys.executable, "-c", NARROWER, file, vectors]
    result = subprocess.run(command, env=as_processor(*processor), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]


@needs_avx2
def test_narrower_tiles_fit_sixteen_registers():
    loops = inner_loops(assembly_of("gemm", *AVX2), "vfmadd")
    assert max(loop.count("vfmadd") for loop in loops) >= 12
    assert not [spill for loop in loops for spill in spills(loop)]


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "softmax"])
def test_activations_that_are_not_fused(activation):
    check_op(lambda x: fc(x.dense, 7, activation), [LABEL, Slot("x", "dense", 3)])


@numba.njit
def both_products(dense, sparse, a, b, bias, scratch, flags):
    gemm(dense, a, b, bias, scratch, flags & 1, flags & 2, flags & 4)
    return sparse_gemm(sparse, a, b, bias, scratch, flags & 1, flags & 2, flags & 4)


@pytest.mark.parametrize("flags", range(8))
@pytest.mark.parametrize("shape", [(33, 65, 64), (530, 221, 130), (97, 600, 577), (530, 400, 128)])
def test_skipping_zeros_changes_no_bit(shape, flags):
    (rows, columns, inner), random = shape, np.random.default_rng(flags)
    swapped = flags == 1 and rows > 64

    def matrix(shape, transposed, density):
        values = random.normal(size=shape) * (random.random(shape) < density)
        return np.ascontiguousarray(values.T if transposed else values, np.float32)

    a = matrix((rows, inner), flags & 1, 1 if swapped else 0.3)
    b = matrix((inner, columns), flags & 2, 0.3 if swapped else 1)
    bias = matrix((columns * (not swapped),), False, 1)
    (b if swapped else a)[-1, -1] = np.nan
    # A last row beyond each result shows any stray write.
    dense, sparse = np.full((2, rows + 1, columns), 7, np.float32)
    scratch = np.full(SCRATCH_FLOATS, np.nan, np.float32)
    assert both_products(dense[:-1], sparse[:-1], a, b, bias, scratch, flags)
    np.testing.assert_array_equal(sparse, dense)
    product = (a.T if flags & 1 else a) @ (b.T if flags & 2 else b) + (0 if swapped else bias)
    np.testing.assert_allclose(
        sparse[:-1], np.maximum(product, 0) if flags & 4 else product, atol=1e-3
    )
