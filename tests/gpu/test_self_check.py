"""The check of a device before it trains: it passes a sound one, and names any fault."""

import re
import sys

import pytest

from slotrain import SlotrainError, nn
from slotrain._native.cuda.device import Device
from slotrain.pserver.config import StoreConfig, TableConfig
from slotrain.trainer import models
from slotrain.trainer.cli.main import main
from slotrain.trainer.cuda.network import kernel_source
from slotrain.trainer.network.optimizer import Optimizer, Schedule
from slotrain.trainer.worker.replica import Recipe
from slotrain.trainer.worker.self_check import check_device
from tests.gpu import cublas_stand_in
from tests.gpu.stand_in import CUDADriverError, StandIn
from tests.gpu.test_jobs import ON_GPU
from tests.gpu.test_ops import LAYOUT, PIECES
from tests.support.models import one_tensor
from tests.support.ops import traced

VERSIONS = "Stand-in, driver for CUDA 13.1, runtime 12.9, NVRTC 12.9, cuBLASLt 120903, CuPy 14.2"


def check(function, precision="fp32"):
    graph, _ = traced(function, LAYOUT)
    recipe = Recipe(graph, LAYOUT.slots, 1, Optimizer(), Schedule(), precision=precision)
    tables = tuple(TableConfig(name=table.name, width=table.width) for table in graph.tables)
    return check_device(Device(0, kernel_source()), recipe, StoreConfig(tables=tables))


def deep(x):
    e = x.embed("e", 3)
    hidden = nn.fc(nn.concat(e.flatten(), x.dense), 8, "relu", name="first")
    return nn.fc(nn.layer_norm(hidden), 1, name="last") + nn.fm(e)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", [*PIECES, *models.NAMES])
def test_a_sound_device_passes(gpu, caplog, name, precision):
    def built_in(x):
        return one_tensor(models.built_in(name)(x, embedding_dim=4, hidden=[32, 16]))

    check(PIECES.get(name, built_in), precision)
    assert "self-check ends" not in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kernel", "op"),
    [
        ("sum_counts", "the search for distinct keys"),
        ("list_keys", "the search for distinct keys"),
        ("pool_weighted", "lookup"),
        ("pad", r"fc \(first.weight\)"),
        ("normalize_lines", "layer_norm"),
        ("fm_pairs", "fm"),
        ("logistic_gradient", "the gradient of logistic_loss"),
        ("normalize_lines_gradient", "the gradient of layer_norm"),
        ("fm_gradient", "the gradient of fm"),
        ("join_unpool", "the gradient of lookup"),
        ("adam", "the dense optimizer"),
        ("pull_rows", "the tables' first rows"),
        ("push_rows", "the row optimizer"),
    ],
)
def test_a_kernel_that_does_nothing_is_named(stand_in, kernel, op, precision):
    stand_in.idle = {kernel}
    with pytest.raises(
        SlotrainError, match=f"self-check in (.* or )?{op}.*: it gives .*{VERSIONS}"
    ):
        check(deep, precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_product_without_its_bias_is_named(stand_in, monkeypatch, precision):
    widened = cublas_stand_in.widened
    monkeypatch.setattr(cublas_stand_in, "widened", lambda x: widened(x) * (x.shape[2] > 1))
    with pytest.raises(SlotrainError, match=r"self-check in fc \(first.weight\)"):
        check(deep, precision)


def test_a_model_that_made_up_rows_do_not_suit_still_trains(gpu, caplog):
    assert check(lambda x: nn.fc(nn.log(x.dense - 2), 1)) is False
    assert "self-check ends at log, which is not finite" in caplog.text


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_fault_that_shows_only_at_a_wait_has_its_op(stand_in, monkeypatch):
    launch, fail = StandIn._launch, failing(CUDADriverError("CUDA_ERROR_ILLEGAL_ADDRESS"))

    def launching(machine, library, name, *rest):
        if name != "run_fm_gradient":
            return launch(machine, library, name, *rest)
        return machine.stream().add(fail, capturable=True)

    monkeypatch.setattr(StandIn, "_launch", launching)
    cause = "the gradient of fm, in the kernel fm_gradient .*ILLEGAL_ADDRESS"
    with pytest.raises(SlotrainError, match=f"gpu:0 failed in {cause}.*{VERSIONS}"):
        check(deep)


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("call", "effect", "cause"),
    [
        ("stand_in.StandIn.RawModule", failing(Exception("no NVRTC")), "compiling the kernels"),
        ("stand_in._Stream.__init__", failing(CUDADriverError("CUDA_ERROR_UNKNOWN")), "its start"),
        (
            "cublas_stand_in.CublasLt._create",
            failing(cublas_stand_in.real.cuBLASLtError.__new__(cublas_stand_in.real.cuBLASLtError)),
            r"the start of cuBLASLt \(cuBLASLtError",
        ),
        (
            "cublas_stand_in.CublasLt._matmul_algo_get_heuristic",
            lambda *_: None,
            r"fc \(\S+\), in cuBLASLt .* has no algorithm",
        ),
        ("cublas_stand_in.CublasLt._matmul", lambda *_: None, r"fc \(\S+\): it gives"),
    ],
)
def test_a_command_stops_with_the_cause_and_no_traceback(
    stand_in, clicks, tmp_path, monkeypatch, capsys, command, call, effect, cause
):
    monkeypatch.setattr(f"tests.gpu.{call}", effect)
    monkeypatch.setattr(
        sys, "argv", ["slotrain", command, str(clicks), f"output={tmp_path}", *ON_GPU]
    )
    with pytest.raises(SystemExit) as ending:
        main()
    said = " ".join(capsys.readouterr().err.split())
    assert ending.value.code == 1 and re.search(f"gpu:0 .* in {cause}.*{VERSIONS}", said)
    assert "Traceback" not in said and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "setting", ["train.precision=bf16", "train.mode=async", "tables.admit_after=2"]
)
def test_check_prints_the_devices_speed(gpu, command, clicks, tmp_path, setting):
    printed = command("check", clicks, f"output={tmp_path / 'run'}", *ON_GPU, setting)
    assert re.search(r"gpu:0 passes its self-check: .*cuBLASLt \d+", printed)
    assert re.search(r"gpu:0 trains [1-9][\d,]* rows a second", printed)
    assert not (tmp_path / "run").exists()


def test_check_of_a_clusters_job_needs_no_gpu_here(command, clicks, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "each worker checks its own" in command("check", clicks, *ON_GPU, "cluster={}")


@pytest.mark.parametrize("shift", [0, 10, 100])
def test_batch_norm_of_columns_that_hardly_vary_raises_no_false_alarm(gpu, shift):
    """It magnifies the rounding of the mean, in a bias's gradient that is otherwise 0."""

    def model(x):
        hidden = nn.fc(nn.fc(x.dense, 32, "sigmoid"), 32, "sigmoid")
        return nn.fc(nn.batch_norm(nn.fc(hidden + shift, 16)), 1)

    check(model)
