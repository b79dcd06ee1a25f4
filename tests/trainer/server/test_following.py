"""A server beside a run that goes on, goes wrong, and starts again."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from slotrain._storage import Folder
from tests.support.jobs import wait_until
from tests.support.served import REQUEST, Served, damage, publish, publish_days


def await_update(served, name):
    """Every process has moved on once the supervisor says so."""
    wait_until(lambda: f"/{name}, of step" in served.log.rpartition("serving ")[2])


@contextlib.contextmanager
def under_load(served, clients=3):
    """Gives a list that holds every reply afterwards."""
    replies, over = [], threading.Event()

    def ask():
        while not over.wait(0.005):
            replies.append(served.score())

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask) for _ in range(clients)]
        try:
            yield replies
        finally:
            over.set()
    for one in asking:
        one.result()


def test_a_run_is_followed_through_damage_pruning_and_a_fresh_start(updates, expected, tmp_path):
    run, published = tmp_path / "run", tmp_path / "run/published"
    others = publish_days(tmp_path / "other", 2, "train.batch_size=16", seed=1)
    owed = [expected(update) for update in (*updates, *others)]
    publish(run, *updates[:2])
    with Served(run, "--processes=2") as served:

        def moves_to(update):
            await_update(served, update.name)
            assert served.score() == expected(update)

        def refuses(count):
            wait_until(lambda: served.metric("refused_updates_total") == count)

        moves_to(updates[1])
        with under_load(served) as replies:
            # A damaged delta holds back those after it, until the next full model.
            shutil.copytree(updates[2], broken := tmp_path / updates[2].name)
            damage(broken)
            publish(run, broken, updates[3])
            refuses(1)
            wait_until(lambda: "delta-000002 is refused" in served.log)
            assert "checksum" in served.log
            assert served.score() == expected(updates[1])
            publish(run, updates[4])
            moves_to(updates[4])
            for old in updates[:4]:
                shutil.rmtree(published / old.name)

            # A copy that brings the manifest first is taken once it is whole.
            (half := published / updates[5].name).mkdir()
            os.link(updates[5] / "model.json", half / "model.json")
            refuses(2)
            rest = shutil.ignore_patterns("model.json")
            shutil.copytree(updates[5], half, ignore=rest, dirs_exist_ok=True)
            moves_to(updates[5])

            # One with no manifest yet is passed over in silence.
            (published / "full-000008/tables").mkdir(parents=True)
            publish(run, updates[6])
            moves_to(updates[6])

            published.rename(tmp_path / "replaced")
            for update in others:
                publish(run, update)
                moves_to(update)
        assert all(reply in owed for reply in replies)
        assert len({reply["steps"] for reply in replies}) > 1
        assert served.metric("refused_updates_total") == 2
        assert served.metric("updates_total") == 5
        assert served.metric("requests_total", route="score") == len(replies) + 7
        wait_until(lambda: served.metric("keys_total", slot="item") == 4 * (len(replies) + 7))
        # The old models' files are let go.
        for worker in served.workers():
            wait_until(lambda w=worker: not any("replaced" in m.path for m in w.memory_maps()))


def test_it_starts_from_the_newest_sound_model(updates, expected, tmp_path):
    publish(tmp_path, *updates)
    damage(tmp_path / "published" / updates[0].name)
    damage(tmp_path / "published" / updates[6].name)
    with Served(tmp_path / "published") as served:
        assert served.score() == expected(updates[5])
        assert served.metric("refused_updates_total") == 1
        await_update(served, updates[5].name)
        assert served.log.count("serving ") == 1


def test_it_waits_for_a_run_that_has_published_nothing(updates, expected, tmp_path):
    shutil.copy(updates[0].parents[1] / "run.json", tmp_path)
    with Served(tmp_path, wait=False) as served:
        wait_until(lambda: "waiting for a model" in served.log)
        (served.address,) = (
            one.laddr for one in psutil.Process(served.process.pid).net_connections()
        )
        assert served.ask("/v2/health/live")[0] == 200
        assert served.ask("/v2/health/ready")[0] == served.ask("/score", REQUEST)[0] == 503
        publish(tmp_path, updates[0])
        served.await_url()
        assert served.ask("/v2/health/ready")[0] == 200
        assert served.score() == expected(updates[0])


def upload(url, *updates):
    for update in updates:
        for name in sorted(Folder(update).files(), key=lambda name: name == "model.json"):
            Folder(url(f"run/published/{update.name}")).write(name, (update / name).read_bytes())


def test_a_url_is_copied_once_and_its_copies_go_again(updates, expected, s3, tmp_path):
    url, start = s3.bucket("served"), len(s3.requests)
    upload(url, *updates[:2])
    with Served(url("run"), "--processes=2") as served:

        def copies():
            return {path.parent.name for path in served.scratch.glob("*/*/run/published/*/tables")}

        assert served.score() == expected(updates[1])
        reads = [path for method, path in s3.requests[start:] if method == "GET"]
        weights = [path for path in reads if "/weights-" in path]
        assert len(weights) == len(set(weights)) == 2
        for worker in served.workers():
            assert any("full-000000/tables/weights" in one.path for one in worker.memory_maps())

        # While the store is away, the model serves on and nothing counts as damaged.
        s3.fault = lambda method, path: 503
        try:
            wait_until(lambda: "waiting up to" in served.log)
            assert served.score() == expected(updates[1])
        finally:
            s3.fault = lambda method, path: None
        upload(url, updates[2])
        await_update(served, updates[2].name)
        assert served.score() == expected(updates[2])
        assert served.metric("refused_updates_total") == 0

        shutil.copytree(updates[3], broken := tmp_path / updates[3].name)
        damage(broken)
        upload(url, broken)
        wait_until(lambda: "refused: s3://served/run/published/delta-000003/tables" in served.log)
        upload(url, updates[4])
        await_update(served, updates[4].name)
        assert served.score() == expected(updates[4])
        assert copies() == {updates[4].name}
        assert "hush" not in served.log

        served.process.send_signal(signal.SIGKILL)
        served.await_end()
        assert list(served.scratch.iterdir()) == []
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(served.address, timeout=120)


@pytest.mark.parametrize("place", ["local", pytest.param("s3", marks=pytest.mark.long)])
def test_shrunk_updates_are_followed(expected, tmp_path, request, place):
    updates = publish_days(tmp_path, 6, "follow.shrink={dtype: int8, min_shows: 8}")
    run, add = tmp_path / "live", functools.partial(publish, tmp_path / "live")
    if place == "s3":
        url = request.getfixturevalue("s3").bucket("shrunk")
        run, add = url("run"), functools.partial(upload, url)
    add(*updates[:2])
    with Served(run) as served:
        assert served.score() == expected(updates[1])
        for update in updates[2:]:
            add(update)
            await_update(served, update.name)
            assert served.score() == expected(update)
        assert served.metric("refused_updates_total") == 0


@pytest.mark.long
def test_memory_stays_flat_over_hundreds_of_deltas(tmp_path, expected):
    updates = publish_days(tmp_path, 400, "follow.full_every=200", items=5000, rows=2048)
    publish(run := tmp_path / "live", updates[0])
    sizes = []
    with Served(run) as served:
        (worker,) = served.workers()
        for update in updates[1:]:
            publish(run, update)
            await_update(served, update.name)
            served.score()
            sizes.append((worker.memory_info().rss, worker.num_fds()))
        assert served.score() == expected(updates[-1])
    early, late = (list(map(max, zip(*part, strict=True))) for part in (sizes[:50], sizes[50:]))
    assert late[0] < early[0] + (8 << 20), sizes
    assert late[1] < early[1] + 20, sizes
