"""Jobs sent by `ray job submit` to three hosts."""

import contextlib
import time

import pytest

from slotrain import run_job
from tests.support.hosts import Hosts
from tests.support.jobs import COMMAND, contents, read_json, wait_until
from tests.support.numbered import ROWS, numbered_job, shows_of_rows

pytestmark = pytest.mark.long

EPOCHS = 8
JOB = f"train.epochs={EPOCHS}", "train.workers=3", "checkpoint.every_steps=200"
CLUSTER = "cluster.servers=3", "cluster.readers=3", "cluster.timeout_s=20"


@pytest.fixture
def hosts(tmp_path):
    with contextlib.closing(Hosts(tmp_path)) as hosts:
        hosts.start(3)
        yield hosts


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return numbered_job(tmp_path_factory.mktemp("numbered"))


@pytest.mark.parametrize("mishap", ["node killed", "link cut"])
def test_a_job_finishes_with_the_same_model(hosts, job, tmp_path, mishap):
    output, log = tmp_path / "run", tmp_path / "job.log"
    submitted = hosts.submit(log, *COMMAND, "train", job, f"output={output}", *JOB, *CLUSTER)

    def saved():
        assert submitted.poll() is None, log.read_text()
        status = read_json(output / "status.json") if (output / "status.json").exists() else {}
        return status.get("checkpoint_step") and status

    servers = [p["host"] for p in wait_until(saved)["processes"] if p["role"] == "server"]
    assert sorted(servers) == ["host0", "host1", "host2"]
    if mishap == "node killed":
        hosts.kill(2)
    else:
        hosts.set_link(2, "down")
        time.sleep(30)
        hosts.set_link(2, "up")
        names = "rows_per_second", "queue_depth", "staleness", "table_keys"
        wait_until(lambda: all(f"ray_slotrain_{name}{{" in hosts.metrics() for name in names), 60)
    assert submitted.wait(900) == 0, log.read_text()
    print(log.read_text())
    assert read_json(output / "summary.json")["restarts"] >= (3 if mishap == "node killed" else 1)
    assert shows_of_rows(output / "model") == [EPOCHS] * ROWS
    run_job(job, [f"output={tmp_path / 'local'}", *JOB])
    assert contents(output / "model") == contents(tmp_path / "local/model")


def test_two_jobs_share_the_cluster_and_unshared_files_are_found_out(hosts, job, tmp_path):
    (tmp_path / "net.py").write_text(
        "from slotrain import nn\ndef net(x):\n    return nn.fc(x.embed('e', 2).flatten(), 1)\n"
    )
    train = " ".join([*COMMAND, "train", str(job), "cluster.servers=2", "train.epochs=1"])
    private = hosts.private
    own_model = f"'model={{name: {private}/net.py:net}}'"
    scripts = {
        "first": f"cp net.py {private} && {train} output=first {own_model}",
        "second": f"{train} output={private}/second && cp -r {private}/second .",
        "third": f"cp {job.parent}/part-0 {private}; {train} output=3 data.train={private}/part-0",
    }
    logs = {name: tmp_path / f"{name}.log" for name in scripts}
    jobs = {name: hosts.submit(logs[name], "sh", "-c", script) for name, script in scripts.items()}
    assert {name: own.wait(600) for name, own in jobs.items()} == {
        "first": 0,
        "second": 0,
        "third": 1,
    }
    for name in "first", "second":
        assert read_json(tmp_path / name / "summary.json")["rows"]["trained"] == ROWS
    assert "is not seen from host" in logs["second"].read_text()
    assert "does not see the job's data" in logs["third"].read_text()
