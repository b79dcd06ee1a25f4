"""The whole picture from Python: datasets on Ray actors, and a trainer's tables on servers."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import warnings

import pytest
import trustme

from slotrain import InputError, SlotrainError, Trainer, run_job
from slotrain.dataset import DatasetLoader, InMemoryDataset, QueueDataset
from slotrain.pserver.rpc.server import Server
from tests.support.feeds import SLOTS, numbers_of, write_files
from tests.support.jobs import contents, is_running, wait_until

KEYS = {"number": [1, 2], "ids": [3, 4]}
both_datasets = pytest.mark.parametrize("kind", [InMemoryDataset, QueueDataset])


def dataset_of(kind, files, **settings):
    dataset = kind()
    dataset.init(batch_size=7, use_var=SLOTS, **settings)
    dataset.set_filelist(files)
    if kind is InMemoryDataset:
        dataset.load_into_memory()
    return dataset


def steps_of(dataset):
    loader = DatasetLoader(dataset, ["cpu", "cpu"], drop_last=False)
    return [[numbers_of(batch) for batch in step] for step in loader]


def readers_in(record):
    """The processes that ran a `pipe_command` which notes its parent."""
    return set(map(int, record.read_text().split()))


@both_datasets
def test_actors_give_the_local_batches_and_end_with_the_dataset(ray_cluster, tmp_path, kind):
    paths, record = write_files(tmp_path, [90, 0, 40, 75]), tmp_path / "pids"
    local = dataset_of(kind, paths)
    remote = dataset_of(kind, paths, readers=2, pipe_command=f"echo $PPID >> {record}; cat")
    assert steps_of(remote) == steps_of(remote) == steps_of(local)
    pids = readers_in(record)
    assert len(pids - {os.getpid()}) == 2
    if kind is InMemoryDataset:
        in_file_order = steps_of(local)
        for dataset in local, remote:
            dataset.global_shuffle(seed=5)
        os.kill(min(pids), signal.SIGKILL)
        assert steps_of(remote) == steps_of(local) != in_file_order
        assert remote.get_memory_data_size() == remote.get_shuffle_data_size() == 205
        remote.release_memory()
    else:
        remote.close()
    wait_until(lambda: not any(map(is_running, readers_in(record))), 60)


def test_a_dropped_dataset_ends_its_actors(ray_cluster, tmp_path):
    record = tmp_path / "pids"
    command = f"echo $PPID >> {record}; cat"
    dataset_of(InMemoryDataset, write_files(tmp_path, [9]), readers=1, pipe_command=command)
    gc.collect()
    wait_until(lambda: not any(map(is_running, readers_in(record))), 60)


def test_the_programs_own_tasks_read_shards_of_rows_on_actors(ray_cluster, tmp_path):
    import ray

    @ray.remote(num_cpus=0)
    def numbers(dataset, index):
        loader = DatasetLoader(dataset, drop_last=False, shard=(index, 2))
        with warnings.catch_warnings(action="error"), contextlib.closing(dataset):
            return [batch["number"].values.tolist() for (batch,) in loader]

    files = write_files(tmp_path, [20, 30])
    with contextlib.closing(dataset_of(InMemoryDataset, files, readers=2)) as dataset:
        dataset.global_shuffle()
        parts = ray.get([numbers.remote(dataset, index) for index in range(2)])
        assert list(map(list, zip(*parts, strict=True))) == steps_of(dataset)


def test_actors_follow_the_programs_working_directory(ray_cluster, tmp_path, monkeypatch, clicks):
    """Ray started elsewhere, as in a notebook that has changed its folder since."""
    paths = write_files(tmp_path, [5])
    with contextlib.closing(
        dataset_of(QueueDataset, paths, readers=1, pipe_command="sh filter")
    ) as dataset:
        for rows in 2, 3:
            (folder := tmp_path / str(rows)).mkdir()
            (folder / "filter").write_text(f"sed {rows + 1},999d")
            monkeypatch.chdir(folder)
            assert steps_of(dataset) == [[list(range(rows)), []]]
    authority = trustme.CA()
    issued = authority.issue_cert("tables.test")
    authority.cert_pem.write_to_path("ca.pem")
    issued.private_key_and_cert_chain_pem.write_to_path("server.pem")
    tls = "{certificate: server.pem, key: server.pem, authority: ca.pem, server_name: tables.test}"
    settings = "output=run", "train.max_steps=2", "train.workers=1", f"cluster.tls={tls}"
    assert run_job(clicks, settings)["steps"] == 2


PRIVATE = """
import os, sys, psutil
from slotrain.dataset import DatasetLoader, InMemoryDataset, QueueDataset, Slot

def opened(kind):
    dataset = kind()
    dataset.init(batch_size=4, use_var=[Slot("key", "sparse")], readers=1)
    dataset.set_filelist(sys.argv[1])
    return dataset

def others():
    return [p.pid for p in psutil.Process().children(True) if p.status() != "zombie"]

memory, queue = opened(InMemoryDataset), opened(QueueDataset)
assert "ray" not in sys.modules
memory.load_into_memory()
assert "RAY_AUTH_TOKEN" not in os.environ
assert len(list(DatasetLoader(queue))) == 2
memory.release_memory()
assert len(list(DatasetLoader(queue))) == 2
queue.close()
assert not others()
memory.load_into_memory()
print(*others())
"""


def test_datasets_share_a_private_ray_that_ends_with_the_last_or_with_the_program(tmp_path):
    (tmp_path / "rows").write_text("1 7\n" * 8)
    environment = {name: value for name, value in os.environ.items() if "RAY_A" not in name}
    command = [sys.executable, "-P", "-c", PRIVATE, tmp_path / "rows"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    pids = list(map(int, done.stdout.split()))
    assert len(pids) > 3
    wait_until(lambda: not any(map(is_running, pids)), 60)


def test_a_job_cannot_join_another_cluster_beside_a_private_one(ray_cluster, train):
    with pytest.raises(InputError, match=r"cannot join .* a private one; close that dataset"):
        train("cluster.address=127.0.0.1:1")


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.setenv("SLOTRAIN_TOKEN", "secret")
    with Server("127.0.0.1", 0, "secret") as first, Server("127.0.0.1", 0, "secret") as second:
        yield [first.address, second.address]


def trainer_of(dataset, **options):
    return Trainer("dnn", dataset, places=["cpu", "cpu"], arguments={"hidden": [4]}, **options)


def test_a_trainer_on_servers_gives_the_local_model_bit_for_bit(tmp_path, servers):
    dataset = dataset_of(QueueDataset, write_files(tmp_path, [60, 41]))
    local, remote = trainer_of(dataset), trainer_of(dataset, servers=servers)
    assert remote.train_from_dataset(dataset) == local.train_from_dataset(dataset)
    stepped = trainer_of(dataset)
    for step in DatasetLoader(dataset, ["cpu", "cpu"], drop_last=False):
        stepped.step(step)
    for name, trainer in ("local", local), ("remote", remote), ("stepped", stepped):
        with pytest.raises(SlotrainError, match="not finite"):
            trainer.step({"label": [0, 1], "x": [[1, 2], [float("inf"), 0]]} | KEYS)
        trainer.step({"label": [0, 1], "x": [[1, 2], [3, 4]]} | KEYS)
        assert trainer.steps == 9
        trainer.save(tmp_path / name)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert contents(tmp_path / "stepped") == contents(tmp_path / "local")
    assert remote.infer_from_dataset(dataset) == local.infer_from_dataset(dataset)


def test_a_trainer_that_is_loaded_onto_servers_goes_on_alike(tmp_path, servers):
    dataset = dataset_of(QueueDataset, write_files(tmp_path, [60, 41]))
    local = trainer_of(dataset, sparse_optimizer="adam")
    local.train_from_dataset(dataset)
    local.save(tmp_path / "half")
    remote = Trainer.load(tmp_path / "half", servers=servers)
    for name, trainer in ("local", local), ("remote", remote):
        trainer.train_from_dataset(dataset)
        trainer.save(tmp_path / name)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_servers_serve_one_trainer_at_a_time(tmp_path, servers, monkeypatch):
    dataset = dataset_of(QueueDataset, write_files(tmp_path, [30]))
    idle, first = (trainer_of(dataset, servers=servers) for _ in range(2))
    report = first.train_from_dataset(dataset)
    measured = first.infer_from_dataset(dataset)
    for use in idle.train_from_dataset, idle.infer_from_dataset:
        with pytest.raises(SlotrainError, match="opened by another"):
            use(dataset)
    idle.close()
    with pytest.raises(InputError, match="keys of another trainer"):
        trainer_of(dataset, servers=servers)
    assert first.infer_from_dataset(dataset) == measured
    first.train_from_dataset(dataset)
    first.close()
    with pytest.raises(InputError, match="closed"):
        first.get_parameters()
    for _ in range(2):  # One that is dropped frees them too.
        assert trainer_of(dataset, servers=servers).train_from_dataset(dataset) == report
        gc.collect()
    for wrong in {"servers": 2}, {"tls": {}}, {"servers": servers, "tls": True}:
        with pytest.raises(InputError, match=r"^(servers|tls)"):
            trainer_of(dataset, **wrong)
    monkeypatch.delenv("SLOTRAIN_TOKEN")
    with pytest.raises(SlotrainError, match="token"):
        trainer_of(dataset, servers=servers)
