"""Products by cuBLASLt: their results, their graphs, and the rules of the library."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from slotrain import SlotrainError, Trainer, nn
from slotrain._native.cuda.cublas import Gemm, Operand
from slotrain._native.cuda.device import Task
from slotrain.trainer.cuda.products import padded_rows
from slotrain.trainer.graph.calls import Buffer, Calls
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.kernel import KERNELS
from tests.gpu.cublas_stand_in import R_16BF, R_32F, real
from tests.gpu.test_ops import LAYOUT, PIECES, assert_close, check, network_of
from tests.gpu.test_steps import SLOTS, model
from tests.support.ops import random_batch, run_twins, traced


@pytest.mark.parametrize("kernel", ["matmul", "matmul_bf16"])
@pytest.mark.parametrize("shape", [(17, 520, 9), (72, 40, 64), (1, 1, 1)])
def test_a_product_matches_its_twin(gpu, kernel, shape):
    """In bf16 too the bound is tight: only the factors are rounded, and sums are in fp32."""
    network, random, (rows, depth, columns) = network_of(Graph()), np.random.default_rng(0), shape
    for flags in range(8):
        a = Buffer(depth, rows) if flags & 1 else Buffer(rows, depth)
        b = Buffer(columns, depth) if flags & 2 else Buffer(depth, columns)
        calls, out, bias = Calls(), Buffer(rows, columns), Buffer(1, columns)
        for one in a, b, bias:
            calls.constants[one] = random.normal(size=(one.rows, one.columns)).astype(np.float32)
        calls.call(KERNELS[kernel], out, a, b, bias, Buffer(1, 0), flags)
        runner = network.runner(calls)
        runner.run()
        assert_close(runner.array(out), run_twins(calls, {})(out), 1e-5)


def test_a_stack_of_many_matrices_takes_several_calls(gpu, monkeypatch):
    monkeypatch.setattr("slotrain._native.cuda.program._STACK_MAX", 7)
    check(PIECES["products"], (19,))


def test_hidden_layers_are_fused_and_exist_only_in_bf16(stand_in):
    graph, out = traced(lambda x: nn.fc(nn.fc(nn.fc(x.dense, 9, "relu"), 5, "relu"), 1), LAYOUT)
    network = network_of(graph, "bf16")
    stage, training = network.stage(), network.compile([out], training=True)
    stage.load(random_batch(LAYOUT, 5, np.random.default_rng(0)))
    training.run(stage)
    kinds = (R_16BF, "RELU_BIAS"), (R_32F, "BIAS"), (R_32F, "DEFAULT")
    assert stand_in.cublasLt.ran == {(R_16BF, R_16BF, d, real.Epilogue[e]) for d, e in kinds}
    hidden = [n for n, node in enumerate(graph.nodes) if getattr(node.op, "relu", False)]
    assert len(hidden) == 2 and all(training.value(node).any() for node in hidden)
    assert not {training.plan.values[n].data for n in hidden} & set(training.program._arrays)
    assert not stand_in.cublasLt.descriptors


def test_padding_is_small_and_has_few_sizes():
    sizes = np.array([padded_rows(rows) for rows in range(20_000)])
    waste = sizes - np.arange(len(sizes))
    assert (waste >= 0).all() and (waste <= np.maximum(16, sizes // 8)).all()
    assert not (sizes % 16).any() and sizes[8192] == 8192 and len(set(sizes[4097:8193])) == 8


def test_each_padded_shape_is_captured_once_for_each_lane(stand_in):
    trainer, random = Trainer(model, SLOTS, places="gpu"), np.random.default_rng(0)
    batch = random_batch(trainer._layout, 64, random)

    def captures(*sizes):
        before = stand_in.calls["capture"]
        for rows in sizes:
            trainer.step(batch.slice(0, rows))
        return stand_in.calls["capture"] - before

    assert captures(64, 64, 64, 64) and not captures(49, 50, 63, 64)
    assert captures(20, 20, 17, 32) == 2
    assert not captures(64, 30, 31, 60)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"a": {"item_bytes": 4}}, "unsupported types"),
        ({"a": {"columns": 16}}, "shapes do not match"),
        ({"a": {"rows": 0}, "out": {"rows": 0}}, "an empty matrix"),
        ({"a": {"columns": 7}, "b": {"rows": 7}}, "too unaligned for tensor cores"),
        ({"a": {"rows": 800}, "out": {"rows": 800}}, "not within live memory"),
        ({"bias": 4}, "the bias's alignment"),
        ({"matrices": 2**16}, "the batch counts"),
    ],
)
def test_the_stand_in_refuses_a_faulty_product(stand_in, fault, message):
    device = network_of(Graph()).device
    memory = {name: device.zeros(256) for name in ("out", "a", "b")}
    fields = {name: Operand(one.address, 8, 8, 2) for name, one in memory.items()}
    sound = Gemm(**fields, bias=0, turn_a=False, turn_b=False, relu=False, matrices=1)
    device.capture([Task("a test", sound)])
    changes = {k: fields[k]._replace(**v) if k in fields else v for k, v in fault.items()}
    with pytest.raises(SlotrainError, match=message + "|an overlap" * ("live" in message)):
        device.capture([Task("a test", sound._replace(**changes))])


def test_the_stand_in_refuses_what_a_capture_forbids(stand_in):
    device = network_of(Graph()).device
    memory = [device.zeros(256) for _ in range(3)]
    gemm = Gemm(*(Operand(one.address, 8, 8, 4) for one in memory), 0, False, False, False, 1)
    with device._current(), contextlib.ExitStack() as made:
        first_use = device._cublas.prepare(gemm, made)
        device._work.begin_capture()
        allocations = (lambda: device.zeros(8)), lambda: device.pinned(8)
        for call in *allocations, device.wait, device.mark, first_use, stand_in.cublasLt.create:
            with pytest.raises((AssertionError, SlotrainError), match="captured"):
                call()


def test_the_real_library_takes_the_descriptors(tmp_path):
    """The bindings ask the driver for its version and no more, so one function plays it."""
    if not shutil.which("g++"):
        pytest.skip("the stand-in for a driver needs g++")
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12090; return 0; }'
    command = "g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"
    subprocess.run(command, input=source, text=True, check=True)
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.real_cublas"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "16 products\n", done.stderr


@pytest.mark.parametrize(("driver", "major"), [(12080, 12), (13000, 13)])
def test_the_libraries_suit_the_driver_where_both_versions_are_installed(tmp_path, driver, major):
    """Empty libraries play PyTorch's. As CuPy's does, the import has NVIDIA's loader choose."""
    if not shutil.which("g++"):
        pytest.skip("the stand-ins for the libraries need g++")
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    sources = {f"nvidia/cu13/lib/lib{name}.so.13": "" for name in ("nvrtc", "cublasLt")}
    sources["libcuda.so.1"] = f"int cuDriverGetVersion(int* own) {{ *own = {driver}; return 0; }}"
    for name, source in sources.items():
        command = "g++", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / name
        subprocess.run(command, input=source, text=True, check=True)
    (tmp_path / "cupy.py").write_text(
        "import os, site\n"
        "site.getsitepackages = lambda own=site.getsitepackages(): [os.getcwd(), *own]\n"
        "from cuda.pathfinder import load_nvidia_dynamic_lib as load\n"
        "print(*(os.path.basename(load(name).abs_path) for name in ('nvrtc', 'cublasLt')))\n"
        "raise SystemExit\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", "from slotrain._native.cuda import device; device.count_gpus()"],
        cwd=tmp_path,
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"libnvrtc.so.{major} libcublasLt.so.{major}\n", done.stderr
