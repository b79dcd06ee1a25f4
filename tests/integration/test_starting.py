"""Pretrained, frozen and inherited tables on a cluster."""

import os
import signal

import pytest

from slotrain import run_job
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.job.run import run
from tests.support.jobs import pids, read_json, wait_until
from tests.support.vectors import (
    FROZEN,
    OWN,
    given_rows,
    rows_of,
    saved_table,
    tensors_of,
    vector_job,
)

long = pytest.mark.long


@pytest.fixture
def job(tmp_path):
    """One table comes from a file, and the other from a model, whose steps its sweeps count on."""
    job = vector_job(tmp_path)
    run_job(job, ["tables={}", f"output={tmp_path / 'earlier'}", "model.hidden=[3]"])
    job["train"] |= {"init_from": tmp_path / "earlier", "init_only": "tables", "workers": 3}
    job["tables"] |= {"sweep_every_steps": 7, "max_keys": 5}
    return job


@pytest.mark.parametrize(
    ("servers", "processes", "frozen"),
    [
        (2, 2, True),
        *(
            pytest.param(*shape, marks=long)
            for shape in [(3, 1, True), (1, 3, True), (2, 1, False)]
        ),
    ],
)
def test_any_cluster_gives_the_local_model_even_if_it_goes_back_to_the_start(
    ray_cluster, job, tmp_path, caplog, servers, processes, frozen
):
    setting, killed = f"{OWN}.frozen={frozen}", []
    run_job(job, [setting, f"output={tmp_path / 'local'}"])

    def kill_a_server_once(status):
        if status["state"] == "training" and not killed:
            file = tmp_path / "run/status.json"
            killed.append(wait_until(lambda: pids(read_json(file), "server"))[0])
            os.kill(killed[0], signal.SIGKILL)

    cluster = f"cluster={{servers: {servers}, worker_processes: {processes}}}"
    summary = run(load_job(job, [setting, cluster]), False, kill_a_server_once)
    assert summary["restarts"] == 1 and "going on from the start" in caplog.text
    assert tensors_of(tmp_path / "run/model") == tensors_of(tmp_path / "local/model")
    assert (rows_of(tmp_path / "run/model") == given_rows()) == frozen


@long
@pytest.mark.parametrize("processes", [1, 2])
def test_frozen_rows_stay_in_async_mode(ray_cluster, job, tmp_path, processes):
    cluster = f"cluster={{servers: 2, worker_processes: {processes}}}"
    summary = run_job(job, [FROZEN, cluster, "train.mode=async", "train.epochs=8"])
    assert rows_of(tmp_path / "run/model") == given_rows()
    assert summary["valid"]["auc"] > 0.9


class CrashError(Exception):
    pass


@long
def test_frozen_rows_stay_without_state_when_other_servers_resume(
    ray_cluster, job, tmp_path, caplog
):
    def crash(status):
        if status["checkpoint_step"]:
            raise CrashError

    settings = [FROZEN, "checkpoint.every_steps=10", "train.sparse_optimizer=adam"]
    run_job(job, [*settings, f"output={tmp_path / 'local'}"])
    with pytest.raises(CrashError):
        run(load_job(job, [*settings, "cluster={servers: 2}"]), False, crash)
    run_job(job, [*settings, "cluster={servers: 1}"])
    assert "going on from the checkpoint" in caplog.text
    assert tensors_of(tmp_path / "run/model") == tensors_of(tmp_path / "local/model")
    assert rows_of(tmp_path / "run/model") == given_rows()
    assert saved_table(tmp_path / "run/model").state_floats == 0
