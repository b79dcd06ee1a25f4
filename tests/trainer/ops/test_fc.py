import os
import subprocess
import sys

import llvmlite.binding
import pytest

from slotrain.dataset.slots import Slot
from slotrain.trainer.nn import fc
from tests.support.ops import check_op

LABEL = Slot("label", "label")


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize(("inputs", "units"), [(1, 1), (5, 33), (49, 65), (221, 97), (530, 300)])
def test_fc(inputs, units, activation):
    slots = [LABEL, Slot("x", "dense", 3)]
    check_op(lambda x: fc(fc(x.dense, inputs), units, activation), slots)


def test_more_rows_than_one_block_of_the_weight_gradient():
    check_op(lambda x: fc(x.dense, 300), [LABEL, Slot("x", "dense", 50)], row_counts=(1100, 3))


def test_fc_acts_on_the_last_axis():
    slots = [LABEL, Slot("a", "sparse"), Slot("b", "sparse")]
    check_op(lambda x: fc(x.embed("e", 5), 3, "relu"), slots)


def test_layers_of_one_name_share_parameters():
    slots = [LABEL, Slot("x", "dense", 4)]
    check_op(lambda x: fc(fc(x.dense, 4, name="twice"), 4, name="twice"), slots)


@pytest.mark.skipif(
    not llvmlite.binding.get_host_cpu_features().get("avx2"), reason="needs an x86 with AVX2"
)
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
def test_narrower_vectors(cpu, features):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not narrower"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "softmax"])
def test_activations_that_are_not_fused(activation):
    check_op(lambda x: fc(x.dense, 7, activation), [LABEL, Slot("x", "dense", 3)])
