"""Jobs with train.device=gpu."""

import logging
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from slotrain import InputError, SlotrainError, run_job
from slotrain._native.cuda.device import DeviceMemoryError
from slotrain._native.cuda.program import Array
from slotrain._storage import Folder
from slotrain.pserver.snapshots.files import Snapshot
from slotrain.pserver.table.partition import Partition
from slotrain.pserver.table.records import SHOWS, WEIGHTS, HashRange
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.cuda.step import WholeStep
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.network.saved import SavedModel
from slotrain.trainer.preflight.synthetic import write_clicks
from slotrain.trainer.worker.pipeline import ExchangePipeline
from tests.support.jobs import Running, contents
from tests.support.models import RANKING, ranking_job

SMALL = "train.max_steps=6", "model.embedding_dim=2", "model.hidden=[8]", "train.batch_size=32"
ON_GPU = *SMALL, "train.device=gpu", "train.workers=1"
ASYNC = "train.mode=async", "train.dense_sync_steps=2"


def assert_alike(actual, expected, tolerance=1e-5):
    assert (actual["rows"], actual["keys"]) == (expected["rows"], expected["keys"])
    assert actual["valid"]["logloss"] == pytest.approx(expected["valid"]["logloss"], tolerance)


@pytest.mark.parametrize(
    ("settings", "choice"),
    [
        ((), "with the tables in its memory"),
        (("tables.admit_after=2",), "in host memory, since admission and eviction run there"),
        (ASYNC, "with the tables in its memory"),
        ((*ASYNC, "train.dense_merge_scale=0.5"), "with the tables in its memory"),
    ],
)
def test_a_job_trains_as_on_the_cpu_and_says_where_its_tables_are(
    gpu, train, caplog, settings, choice
):
    caplog.set_level(logging.INFO, "slotrain")
    expected = train(*SMALL, "train.workers=1", *settings, into="cpu")
    assert "auto, which trains on the CPU" in caplog.text
    assert_alike(train(*ON_GPU, *settings), expected)
    assert choice in caplog.text and "from here on" not in caplog.text


@pytest.mark.parametrize("name", RANKING)
def test_a_ranking_model_trains_as_on_the_cpu(gpu, tmp_path, name):
    job = ranking_job(name, tmp_path, rows=129)
    expected = run_job(job, [f"output={tmp_path / 'cpu'}"])
    assert_alike(run_job(job, ["train.device=gpu", "train.workers=1"]), expected, 1e-4)


@pytest.fixture
def overlapping_cpu(monkeypatch):
    """A CPU job then pulls a step early too, as it does on a cluster."""
    monkeypatch.setattr("slotrain.pserver.embedded.EmbeddedStore.overlaps", True)


@pytest.mark.parametrize("too_large", [False, True])
def test_async_pulls_from_host_memory_run_during_the_step(
    stand_in, train, monkeypatch, overlapping_cpu, too_large
):
    settings = *ON_GPU, *ASYNC, *(() if too_large else ("tables.admit_after=2",))
    expected = train(*settings, "train.device=cpu", into="cpu")
    exchange, compute = Partition.exchange, ExchangePipeline._compute
    meeting, met = threading.Barrier(2, timeout=20), []

    def exchanging(partition, channel, push, pull, dense):
        if push and pull:
            met.append(meeting.wait())
        return exchange(partition, channel, push, pull, dense)

    def computing(pipeline, step, *rest):
        if 0 < step.number < 5:  # The first has no push beside it, and the last no pull.
            meeting.wait()
        return compute(pipeline, step, *rest)

    monkeypatch.setattr(Partition, "exchange", exchanging)
    monkeypatch.setattr(ExchangePipeline, "_compute", computing)
    monkeypatch.setattr("slotrain.pserver.cuda.tables._ROWS_MAX", 1)
    assert_alike(train(*settings), expected)
    assert len(met) == 4
    assert not any("slotrain-exchange" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("bound", [0, 64])
def test_async_workers_share_tables_in_host_memory(stand_in, train, tmp_path, bound):
    """Threads decide which rows a pull sees. With tiny rates that hardly changes a gradient, so
    what each row has learnt must be the same, and a lost or doubled push would show."""
    settings = *SMALL, *ASYNC, "train.workers=2", f"train.max_staleness={bound}"
    settings += "train.optimizer={name: sgd, lr: 1.0e-5}", "tables.init_range=0"
    settings += ("train.sparse_optimizer={name: sgd, lr: 1.0e-5}",)
    assert_alike(train(*settings, "train.device=gpu"), train(*settings, into="cpu"), 1e-6)
    actual, expected = (cells_of(tmp_path / name / "model") for name in ("run", "cpu"))
    assert np.array_equal(actual[:, SHOWS], expected[:, SHOWS])
    learnt, wanted = (cells[:, WEIGHTS:].view(np.float32) for cells in (actual, expected))
    assert np.abs(learnt - wanted).max() < 1e-3 * np.abs(wanted).max()


def test_async_tables_that_outgrow_the_device_lose_no_step(
    stand_in, train, tmp_path, monkeypatch, caplog
):
    settings = *ON_GPU, *ASYNC, "train.dense_merge_scale=0.5", "tables.decay=0.5"
    settings += ("tables.sweep_every_steps=2",)
    start = WholeStep.start

    def filling(whole, batch, step, lr_scale):
        if step == 5:  # The last, so that no pull is early.
            raise DeviceMemoryError("full")
        return start(whole, batch, step, lr_scale)

    monkeypatch.setattr(WholeStep, "start", filling)
    assert_alike(train(*settings), train(*settings, "train.device=cpu", into="cpu"))
    assert "since gpu:0 is full" in caplog.text
    assert np.array_equal(*(shows_of(tmp_path / name / "model") for name in ("run", "cpu")))


def test_bf16_is_close_to_fp32(gpu, train):
    actual, expected = train(*ON_GPU, "train.precision=bf16"), train(*ON_GPU, into="fp32")
    assert_alike(actual, expected, 1e-2)
    assert actual["valid"]["logloss"] != expected["valid"]["logloss"]


def test_each_gpu_gets_a_worker(stand_in, train):
    settings = *SMALL, "train.batch_size=512", "train.max_steps=2"
    actual = train(*settings, "train.device=gpu")
    assert actual["workers"] == 2
    assert_alike(actual, train(*settings, "train.workers=2", into="cpu"))
    with pytest.raises(InputError, match="a GPU of its own, and this machine has 2"):
        train(*ON_GPU, "train.workers=3", into="many")


def test_without_cupy_a_job_names_the_remedy(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match=r"train\.device: a GPU needs CuPy.*`gpu` extra"):
        train(*ON_GPU)


def test_a_cluster_reserves_a_gpu_for_each_worker(clicks):
    from slotrain.trainer.runtime.cluster import _seen_by
    from slotrain.trainer.runtime.resources import with_worker_gpus

    setup = Setup(load_job(clicks, ["train.device=gpu", "cluster={}", "train.batch_size=4096"]))
    job = setup.resolved(3, workers_before=8)
    seen = [_seen_by(own, len(own), setup.recipe(job)).gpus for own in (range(1), range(1, 3))]
    assert seen == [{0: 0}, {1: 0, 2: 1}]
    assert _seen_by(range(3), 2, setup.recipe(job)).gpus == {0: 0, 1: 1, 2: 0}
    assert with_worker_gpus(job.cluster).resources.worker.gpus == 1


@pytest.fixture
def actors_with_gpus(stand_in, tmp_path, monkeypatch):
    """Every process that imports CuPy gets a stand-in, and notes which GPU Ray has given it."""
    (tmp_path / "cupy.py").write_text(
        "import os, pathlib, sys\n"
        "from tests.gpu.stand_in import MODULES, StandIn\n"
        "pathlib.Path(__file__).with_name('gpu-' + os.environ['CUDA_VISIBLE_DEVICES']).touch()\n"
        "sys.modules.update(dict.fromkeys(MODULES, machine := StandIn(gpus=1)))\n"
        "machine.idle = {os.environ.get('IDLE_KERNEL')}\n"
    )
    (tmp_path / "tests").symlink_to(Path(__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.long
def test_an_actors_faulty_gpu_stops_the_job(actors_with_gpus, clicks, tmp_path, monkeypatch):
    monkeypatch.setenv("IDLE_KERNEL", "pool")
    with Running(clicks, tmp_path / "run", *ON_GPU, "cluster={}") as run:
        assert run.process.wait(300) == 1
    assert "self-check in lookup" in " ".join(run.log.split()) and "Traceback" not in run.log


@pytest.mark.long
# Two async workers would not give the same model twice.
@pytest.mark.parametrize(("mode", "workers"), [("sync", 2), ("async", 1)])
def test_actors_on_ray_with_the_tables_on_servers(
    actors_with_gpus, clicks, tmp_path, mode, workers
):
    settings = *SMALL, "cluster={}", f"train.mode={mode}", f"train.workers={workers}"
    settings += ("train.dense_sync_steps=2",) if mode == "async" else ()
    summaries = []
    for device in "gpu", "cpu":
        with Running(clicks, tmp_path / device, *settings, f"train.device={device}") as run:
            summaries.append(run.finish())
    assert len(list(tmp_path.glob("gpu-[01]"))) == workers
    assert_alike(*summaries)


@pytest.mark.parametrize(("first", "second"), [("gpu", "cpu"), ("cpu", "gpu"), ("gpu", "gpu")])
def test_a_checkpoint_moves_between_devices(gpu, train, tmp_path, monkeypatch, first, second):
    settings = *ON_GPU, "checkpoint.every_steps=3", "tables.decay=0.5", "tables.sweep_every_steps=2"
    expected = train(*settings, into="whole")
    with monkeypatch.context() as patch, pytest.raises(SlotrainError, match="a crash"):
        patch.setattr("slotrain.trainer.job.driver.Driver._finish", crash)
        train(*settings, f"train.device={first}")
    shutil.rmtree(max((tmp_path / "run/checkpoints").iterdir()))
    actual = train(*settings, f"train.device={second}")
    assert actual["rows"].pop("replayed") == 3 * 32
    del expected["rows"]["replayed"]
    assert_alike(actual, expected)
    models = [contents(tmp_path / name / "model") for name in ("run", "whole")]
    if first == second:
        assert models[0] == models[1]
    assert np.array_equal(*(shows_of(tmp_path / name / "model") for name in ("run", "whole")))


def crash(*_):
    raise SlotrainError("a crash")


def cells_of(model):
    return Snapshot(SavedModel(Folder(model)).tables).records(0, False, HashRange(0, 0)).cells


def shows_of(model):
    cells = cells_of(model)
    assert (cells[:, SHOWS].view(np.float32) % 1).any(), "no count has decayed"
    return cells[:, : SHOWS + 2]


@pytest.mark.parametrize(("eager_inputs", "mode"), [(False, "sync"), (True, "async")])
def test_a_step_is_one_graph_and_the_host_stays_a_step_ahead(
    stand_in, train, tmp_path, monkeypatch, eager_inputs, mode
):
    stand_in.eager_inputs = eager_inputs
    start, calm_steps = WholeStep.start, []
    # The inputs; and the tables' counts, the loss and the gradients' flag.
    calm = {"replay": 1, "wait for a mark": 1, "pinned copy": 4}

    def watched(whole, *arguments):
        before, ahead = stand_in.calls.copy(), whole.tables.next_step - whole.tables.steps
        flight = start(whole, *arguments)
        calls = stand_in.calls - before
        # The one wait is for the step before the last, whose lane this one takes.
        calm_steps.append(ahead == 1 and calls == calm)
        return flight

    monkeypatch.setattr(WholeStep, "start", watched)
    settings = *ON_GPU, "train.max_steps=14", f"train.mode={mode}"
    actual = train(*settings)
    assert any(calm_steps)
    assert_alike(actual, train(*settings, "train.device=cpu", into="cpu"))


@pytest.mark.parametrize("eager_inputs", [False, True])
def test_a_step_on_a_store_copies_only_pinned_memory_and_waits_once(
    stand_in, train, monkeypatch, eager_inputs
):
    stand_in.eager_inputs = eager_inputs
    advance, fetch, steps, direct = ExchangePipeline.advance, Array.fetch, [], []

    def watched(pipeline, step):
        before = stand_in.calls.copy()
        direct.clear()
        trained = advance(pipeline, step)
        steps.append((stand_in.calls - before, len(direct)))
        return trained

    settings = *ON_GPU, "train.max_steps=12", "tables.admit_after=2"
    expected = train(*settings, "train.device=cpu", into="cpu")
    monkeypatch.setattr(ExchangePipeline, "advance", watched)
    monkeypatch.setattr(Array, "fetch", lambda *given: direct.append(fetch(*given)))
    assert_alike(train(*settings), expected)
    calls, fetches = steps[10]
    # The search, the gradients and the optimizer. The rows and the dense sum go with no staging.
    assert (calls["replay"], fetches, calls["wait for all"], calls["other copy"]) == (3, 2, 1, 0)


def test_a_job_stops_at_the_step_that_is_not_finite(gpu, train):
    settings = *ON_GPU, "train.optimizer={name: sgd, lr: 1.0e+30}"
    messages = []
    for device in "gpu", "cpu":
        with pytest.raises(SlotrainError, match="not finite at step 1") as failure:
            train(*settings, f"train.device={device}", into=device)
        messages.append(str(failure.value))
    assert messages[0] == messages[1]


@pytest.mark.gpu
def test_the_standard_net_in_bf16_at_batch_8192(real_gpu, tmp_path):
    write_clicks(tmp_path, rows=400_000, files=4, seed=0)
    settings = "model.hidden=[512,256,128,32]", "train.batch_size=8192", "train.workers=1"

    def run(into, *more):
        summary = run_job(tmp_path / "job.yaml", [f"output={tmp_path / into}", *settings, *more])
        return summary["valid"]["auc"]

    on_gpu = "train.device=gpu", "train.precision=bf16"
    assert run("first", *on_gpu) == pytest.approx(run("cpu"), abs=0.002)
    run("again", *on_gpu)
    assert contents(tmp_path / "first/model") == contents(tmp_path / "again/model")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_criteo_job(real_gpu, real_data, tmp_path, precision):
    def run(device, into):
        data = [
            f"data.train={real_data}/criteo/train",
            f"data.valid={real_data}/criteo/valid.tsv.gz",
        ]
        settings = *data, f"output={tmp_path / into}", f"train.device={device}", "train.workers=1"
        settings += (f"train.precision={precision if device == 'gpu' else 'fp32'}",)
        return run_job(Path(__file__).parents[2] / "configs/criteo.yaml", settings)["valid"]["auc"]

    assert run("gpu", "first") == pytest.approx(run("cpu", "cpu"), abs=0.002)
    run("gpu", "again")
    assert contents(tmp_path / "first/model") == contents(tmp_path / "again/model")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("tables.precision=fp16", "rows in fp16 have no"), ("tables.disk=rows", "tables.disk is set")],
)
def test_large_tables_stay_on_the_host(gpu, train, caplog, monkeypatch, tmp_path, setting, reason):
    caplog.set_level(logging.INFO, "slotrain")
    monkeypatch.chdir(tmp_path)
    expected = train(*SMALL, "train.workers=1", setting, into="cpu")
    assert_alike(train(*ON_GPU, setting), expected)
    assert f"in host memory, since {reason}" in caplog.text
