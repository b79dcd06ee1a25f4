"""Jobs whose tables lie mostly on a disk, or in 16 bits."""

import signal
import subprocess

import pytest

from slotrain import InputError, run_job
from slotrain.trainer.preflight.synthetic import write_clicks
from tests.integration.test_recovery import run_with_kills
from tests.support.jobs import COMMAND, Running, contents, read_json

BUDGET_BYTES = 6 << 20
WIDE = "model.embedding_dim=64", "model.hidden=[8]", "train.workers=2", "train.batch_size=128"
HALVES = "tables.precision=fp16", "train.sparse_optimizer.name=adam"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    write_clicks(folder := tmp_path_factory.mktemp("clicks"), rows=20_000, files=3, seed=0)
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def in_memory(job):
    summary = run_job(job, [f"output={job.parent}/in_memory", *WIDE, *HALVES])
    assert sum(table["bytes"] for table in summary["tables"].values()) > 3 * BUDGET_BYTES
    assert "disk" not in summary
    return job.parent / "in_memory"


def tier(folder, servers=1):
    budget_gb = BUDGET_BYTES / servers / 2**30
    return *WIDE, *HALVES, f"tables.disk={folder}", f"tables.server_memory_gb={budget_gb}"


def test_a_local_job_gives_the_same_model_and_its_hit_rate(job, in_memory, tmp_path, command):
    printed = command("train", job, f"output={tmp_path}/run", *tier(tmp_path / "disk"))
    assert contents(tmp_path / "run/model") == contents(in_memory / "model")
    summary = read_json(tmp_path / "run/summary.json")
    disk, rate = summary["disk"], f"{summary['disk']['hit_rate']:.1%}"
    assert summary["valid"] == read_json(in_memory / "summary.json")["valid"]
    assert disk["memory_bytes"] <= BUDGET_BYTES < disk["disk_bytes"] and 0.5 < disk["hit_rate"] < 1
    assert disk["read_ahead"] > disk["read_late"]
    assert f"with a hit rate of {rate}" in printed
    assert rate in (tmp_path / "run/report.html").read_text()
    assert not list((tmp_path / "disk").iterdir())


@pytest.mark.parametrize("processes", [1, 2])
def test_a_cluster_gives_it_after_a_kill(ray_cluster, job, in_memory, tmp_path, processes):
    cluster = "cluster.servers=2", f"cluster.worker_processes={processes}"
    settings = *tier(tmp_path / "disk", 2), *cluster, "checkpoint.every_steps=50"
    summary = run_with_kills(job, tmp_path / "run", settings, {60: ("server", signal.SIGKILL)})
    assert summary["restarts"] == 1 and summary["disk"]["disk_bytes"] > BUDGET_BYTES
    assert bool(summary["disk"]["read_ahead"]) == (processes > 1)
    assert contents(tmp_path / "run/model") == contents(in_memory / "model")


def test_a_full_disk_stops_the_job_which_resumes_elsewhere(job, in_memory, tmp_path):
    (small := tmp_path / "small").mkdir()
    script = f'mount -t tmpfs -o size=9m none "{small}" && exec "$@"'
    mounted = "unshare", "-rm", "sh", "-c", script, "sh"
    probe = "dd", "if=/dev/zero", f"of={small}/probe", "bs=4096", "count=1", "oflag=direct"
    if subprocess.run([*mounted, *probe], capture_output=True).returncode:
        pytest.skip("it needs a tmpfs of its own, with direct I/O")
    train = *COMMAND, "train", job, f"output={tmp_path}/run", "checkpoint.every_steps=10"
    failed = subprocess.run([*mounted, *train, *tier(small)], capture_output=True, text=True)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert f"tables.disk: in {small}, the disk is full" in failed.stderr
    assert "is a tmpfs" in failed.stderr
    summary = run_job(job, [f"output={tmp_path}/run", *tier(tmp_path / "large")])
    assert summary["rows"]["replayed"] < 20 * 128
    assert contents(tmp_path / "run/model") == contents(in_memory / "model")


def test_a_run_goes_on_in_the_other_precision(job, in_memory, tmp_path, command):
    """Only one table stays in 16 bits."""
    settings = *WIDE, *HALVES, "train.epochs=2", "checkpoint.every_steps=20"
    with Running(job, tmp_path / "run", *settings) as running:
        running.status_when(lambda status: status["checkpoint_step"])
    other = "tables.precision=fp32", "tables.by_name={embedding/C1: {precision: fp16}}"
    assert run_job(job, [f"output={tmp_path}/run", *settings, *other])["rows"]["trained"] == 40_000
    tables = read_json(tmp_path / "run/model/tables/manifest.json")["tables"]
    assert [table["name"] for table in tables if "dtype" in table] == ["embedding/C1"]


def test_a_model_in_16_bits_scores_exports_and_shrinks(job, in_memory, tmp_path, command):
    valid = job.parent / "valid"
    auc = f"{read_json(in_memory / 'summary.json')['valid']['auc']:.4f}"
    command("shrink", in_memory, "-o", tmp_path / "small", "--dtype", "fp16")
    for model in in_memory, tmp_path / "small":
        assert auc in command("eval", model, valid)
    command("export", in_memory, "-o", tmp_path / "exported")
    assert (tmp_path / "exported/manifest.json").exists()


def test_a_url_is_no_disk(job, tmp_path):
    with pytest.raises(InputError, match=r"tables\.disk: give a folder on a local disk"):
        run_job(job, [f"output={tmp_path}/run", "tables.disk=s3://bucket/rows"])
