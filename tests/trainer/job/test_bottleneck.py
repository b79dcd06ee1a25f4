"""Advice is given only where the job and its machines leave room to follow it."""

import itertools
import re

import pytest

from slotrain.dataset.chunks import CHUNK_BYTES, Chunk
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.job import run as running
from slotrain.trainer.job.bottleneck import Circumstances, bottleneck
from slotrain.trainer.runtime.local import LocalRuntime

STAGES = "reading", "data", "pull", "compute", "push", "barrier"
JOB = {"output": "run", "data": {"format": "criteo", "train": "clicks"}, "train": {"workers": 2}}
NOTHING = "No setting is likely to cut that on this hardware."
FULL = "Every core has a worker, so more workers would not help."
QUEUE, SERVED, ASYNC = "data.dataset=queue", "cluster.servers=1", "train.mode=async"


def sentence(shares, settings="", cores=2, gpus=None, hosts=1, chunks=64, chunk_bytes=CHUNK_BYTES):
    job = load_job(JOB, settings.split())
    processes = [{"role": "worker", "host": f"h{n}"} for n in range(hosts if job.cluster else 0)]
    files = [Chunk("clicks", number, chunk_bytes) for number in range(chunks)]
    run = Circumstances(job, cores, gpus or cores, processes, files, tables=26)
    return bottleneck(dict.fromkeys(STAGES, 0.0) | shares, run)


def test_a_job_that_waits_for_rows_from_a_disk_is_told_so():
    run = Circumstances(load_job(JOB), 2, 2, [], [], 26, reads_rows_from_disk=True)
    shares = dict.fromkeys(STAGES, 0.0) | {"pull": 1.0}
    assert "pushes: raise tables.server_memory_gb, or give tables.disk a" in bottleneck(shares, run)


LONG = {"chunks": 1, "chunk_bytes": 9 * CHUNK_BYTES}
CASES = [
    ("compute", "", {}, FULL),
    ("compute", "train.workers=1", {}, "raise train.workers to 2."),
    ("compute", "train.batch_size=1024", {"cores": 8}, "raise train.workers to 4."),
    ("compute", ASYNC, {"cores": 8}, "raise train.workers to 8."),
    (
        "compute",
        "",
        {"cores": 8},
        "raise train.workers together with train.batch_size, 256 rows for each.",
    ),
    ("compute", "train.workers=4", {}, "lower train.workers to 2."),
    ("compute", "train.device=gpu", {"cores": 8, "gpus": 2}, FULL.replace("core", "GPU")),
    ("compute", f"train.device=gpu {ASYNC}", {"cores": 8, "gpus": 4}, "raise train.workers to 4."),
    ("push", "", {}, "raise train.batch_size."),
    ("push", "train.batch_size=4096", {}, NOTHING),
    ("push", "train.batch_size=4096", {"cores": 4}, "raise train.workers to 4."),
    ("pull", SERVED, {"cores": 64}, "raise train.batch_size."),
    ("pull", f"{SERVED} train.batch_size=4096", {"cores": 5}, "raise cluster.servers."),
    ("pull", f"{SERVED} train.batch_size=4096", {"cores": 4}, NOTHING),
    (
        "pull",
        f"{SERVED} train.workers=4",
        {"cores": 8, "hosts": 2},
        "set cluster.worker_processes to 1, or raise train.batch_size.",
    ),
    ("pull", f"{SERVED} train.workers=8", {"cores": 8, "hosts": 2}, "raise train.batch_size."),
    ("pull", "cluster.servers=4 train.batch_size=4096", {"cores": 64}, "raise train.batch_size."),
    (
        "pull",
        f"{SERVED} train.batch_size=2048 train.workers=40",
        {"cores": 64, "hosts": 2},
        "raise train.batch_size.",
    ),
    ("barrier", "", {}, "try train.mode: async."),
    (
        "barrier",
        "train.batch_size=64",
        {},
        "raise train.batch_size to 512, or try train.mode: async.",
    ),
    ("barrier", "train.workers=4", {}, "lower train.workers to 2."),
    ("barrier", f"{SERVED} {ASYNC}", {}, NOTHING),
    ("barrier", f"{SERVED} {ASYNC}", {"hosts": 2}, "look for a slow machine."),
    ("reading", "", {}, NOTHING),
    ("reading", "data.pipe_command=zcat", {}, "speed up data.pipe_command."),
    ("reading", "train.workers=1", {}, "read while training with data.dataset: queue."),
    ("reading", "train.workers=1 train.epochs=2", {}, NOTHING),
    ("reading", "train.workers=1 data.valid=0.1", {}, NOTHING),
    ("reading", "train.epochs=2", LONG, "split the data into more files."),
    ("reading", "train.epochs=2", LONG | {"chunks": 2}, NOTHING),
    ("reading", f"{SERVED} train.epochs=2", {"cores": 64}, NOTHING),
    ("reading", SERVED, {"hosts": 2}, "raise cluster.readers to 2."),
    ("reading", "cluster.readers=2", {"hosts": 2}, NOTHING),
    ("reading", f"{SERVED} train.epochs=2", {"hosts": 2, "chunks": 1}, NOTHING),
    ("data", "", {}, NOTHING),
    ("data", QUEUE, {}, NOTHING),
    ("data", QUEUE, LONG, "split the data into more files."),
    ("data", f"{QUEUE} data.shuffle=false", LONG, NOTHING),
    (
        "data",
        f"{QUEUE} train.epochs=2",
        {},
        "parse only once with data.dataset: in_memory, if the rows fit.",
    ),
    ("data", SERVED, {}, NOTHING),
    ("data", SERVED, {"cores": 5}, "raise cluster.readers."),
]


@pytest.mark.parametrize(("stage", "settings", "machines", "advice"), CASES)
def test_a_remedy_needs_its_conditions(stage, settings, machines, advice):
    said = sentence({stage: 0.9}, settings, **machines)
    assert re.fullmatch(rf"Workers spent 90% of their time [a-z ]+[:.] {re.escape(advice)}", said)


def test_a_full_machine_gets_the_remedy_of_its_second_stage():
    shares = {"compute": 0.35, "barrier": 0.25, "data": 0.15, "reading": 0.1, "pull": 0.15}
    finding = "Workers spent 35% of their time computing"
    assert sentence(shares) == f"{finding}, and 25% waiting for each other: try train.mode: async."
    assert sentence(shares | {"barrier": 0.1}) == f"{finding}. {FULL}"


def test_pulls_and_pushes_count_together():
    said = sentence({"pull": 0.3, "push": 0.3, "data": 0.4})
    assert said.startswith("Workers spent 60% of their time in pulls and pushes")


@pytest.mark.parametrize("stage", STAGES)
def test_no_job_is_told_to_do_what_it_does_or_cannot(stage):
    for queue, served, mode, epochs in itertools.product(
        ["", QUEUE], ["", SERVED], ["", ASYNC], ["", "train.epochs=2"]
    ):
        said = sentence({stage: 1}, f"{queue} {served} {mode} {epochs}")
        assert not re.search("train.workers|cluster|pipe_command|machine", said)
        assert not (mode and "async" in said)
        assert ("queue" if queue else "in_memory") not in said


@pytest.mark.parametrize(("cores", "advice"), [(1, FULL), (2, "raise train.workers to 2.")])
def test_a_run_is_advised_by_its_own_cores(train, monkeypatch, cores, advice):
    monkeypatch.setattr(LocalRuntime, "cores", lambda _: cores)
    shares = dict.fromkeys(STAGES, 0.0) | {"compute": 1.0}
    monkeypatch.setattr(running, "shares_of", lambda *_: shares)
    assert train("train.workers=1", "train.batch_size=512")["bottleneck"].endswith(advice)
