"""Starting and stopping, deaths, overload, slow clients and the token."""

import contextlib
import json
import resource
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from slotrain.trainer.server.limits import BODY_BYTES_MAX, HELD_BYTES_MAX, QUEUE_MAX, ROWS_MAX
from slotrain.trainer.server.scratch import new_scratch
from tests.support.hosts import SUBNET
from tests.support.island import Island
from tests.support.jobs import COMMAND, is_running, slotrain, wait_until
from tests.support.served import (
    CONTEXT,
    REQUEST,
    ROWS,
    Served,
    damage,
    publish,
    publish_days,
    reply_on,
)

BODY = json.dumps(REQUEST).encode()


def head(size, more=b""):
    return b"POST /score HTTP/1.1\r\nhost: here\r\n%bcontent-length: %d\r\n\r\n" % (more, size)


def refuses_connections(address):
    try:
        socket.create_connection(address, timeout=10).close()
    except ConnectionRefusedError:
        return True
    except (ConnectionResetError, TimeoutError):
        pass
    return False


def test_a_dead_worker_is_replaced_and_sigterm_finishes_what_is_in_flight(
    updates, expected, tmp_path
):
    publish(tmp_path, *updates[:2])
    with Served(tmp_path, "--processes=2") as served:
        assert served.url.startswith("http://127.0.0.1:")
        served.score()
        for worker in served.workers():
            worker.kill()
            wait_until(lambda w=worker: not is_running(w.pid))
        assert served.score() == expected(updates[1])
        publish(tmp_path, updates[2])
        wait_until(lambda: served.metric("lost_processes_total") == 2 and "000002" in served.log)
        wait_until(lambda: len(served.workers()) == 2)

        with served.raw(head(len(BODY), b"expect: 100-continue\r\n")) as connection:
            assert b"100 Continue" in connection.recv(100)
            served.process.terminate()
            wait_until(lambda: refuses_connections(served.address))
            connection.sendall(BODY)
            status, reply = reply_on(connection)
        assert (status, json.loads(reply)) == (200, expected(updates[2]))
        assert served.await_end() == 0
        assert served.process.stdout.read() == ""
        assert list(served.scratch.iterdir()) == []


@pytest.mark.long
def test_a_start_removes_only_what_a_killed_server_left(updates, tmp_path):
    (users := tmp_path / "slotrain-serve-settings").mkdir()
    with Served(updates[0], TMPDIR=str(tmp_path)) as first:
        (left,) = set(tmp_path.iterdir()) - {users}
        family = [psutil.Process(first.process.pid), *first.workers()]
        for action in psutil.Process.suspend, psutil.Process.kill:
            list(map(action, family))
        first.await_end()
    assert left.exists()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path))
        with new_scratch() as living, new_scratch() as other:
            assert set(tmp_path.iterdir()) == {users, living.path, other.path}
    assert list(tmp_path.iterdir()) == [users]


def test_overload_is_refused_while_health_still_answers(server):
    (worker,) = server.workers()
    slow = json.dumps({"context": CONTEXT, "rows": ROWS[:1] * (ROWS_MAX // 20)}).encode()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect()) for _ in range(3 * QUEUE_MAX)]
        for client in clients:
            server.ask("/v2/health/live", over=client)
        # All requests arrive at one moment.
        worker.suspend()
        try:
            for client in clients[1:]:
                client.request("POST", "/score", slow)
            clients[0].request("GET", "/v2/health/ready")
        finally:
            worker.resume()
        health, *replies = (client.getresponse() for client in clients)
        assert health.status == 200
        assert {reply.status for reply in replies} == {200, 503}
        assert all(reply.headers["retry-after"] for reply in replies if reply.status == 503)
    server.score()


def test_unfinished_bodies_take_bounded_memory_and_no_place_in_the_queue(server):
    with contextlib.ExitStack() as stack:
        for _ in range(2 * QUEUE_MAX):
            stack.enter_context(server.raw(head(len(BODY)) + BODY[:9]))
        server.score()
        before = server.metric("requests_total", status="503")
        for _ in range(HELD_BYTES_MAX // BODY_BYTES_MAX + 1):
            stack.enter_context(server.raw(head(BODY_BYTES_MAX) + bytes(BODY_BYTES_MAX - 1)))
        wait_until(lambda: server.metric("requests_total", status="503") > before, 30)
    wait_until(lambda: server.ask("/score", BODY.ljust(BODY_BYTES_MAX))[0] == 200, 30)


def test_updates_go_on_with_more_connections_than_the_soft_limit(updates, expected, tmp_path):
    publish(tmp_path, updates[0])
    limits, few = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds() + 64
    resource.setrlimit(resource.RLIMIT_NOFILE, (few, limits[1]))
    try:
        served = Served(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with served, contextlib.ExitStack() as stack:
        for _ in range(few):
            served.ask("/v2/health/live", over=stack.enter_context(served.connect()))
        publish(tmp_path, updates[1])
        owed = expected(updates[1])
        wait_until(lambda: served.score() == owed, 60)


@pytest.mark.long
def test_silent_and_slow_clients_are_cut_off_but_idle_ones_stay(server):
    with server.connect() as idle:
        server.score(over=idle)
        for connection in list(map(server.raw, [b"", b"POST /sco", head(99) + b"{"])):
            with connection, contextlib.suppress(ConnectionResetError):
                assert connection.recv(1) == b""
        server.score(over=idle)


def test_a_token_guards_all_but_health_also_over_ipv6(updates):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with Served(updates[0], "--host=::1", SLOTRAIN_TOKEN="sesame") as served:
        assert served.url.startswith("http://[::1]:")
        guarded = ("/score", REQUEST), ("/v2/models/m/infer", {}), ("/metrics", None), ("/v2", None)
        for path, body in guarded:
            for header in None, "Bearer sesam", "sesame", "Bearer sésame":
                assert served.ask(path, body, header and {"authorization": header})[0] == 401
        for path in "health/live", "health/ready", "models/m/ready":
            assert served.ask(f"/v2/{path}")[0] == 200
        served.headers = {"authorization": "Bearer sesame"}
        served.score()
        assert "sesame" not in served.log


ASK = """
import sys, urllib.request as web
for headers in {"authorization": "Bearer sesame"}, {}:
    try:
        print(web.urlopen(web.Request(sys.argv[1] + "/v2", headers=headers)).status)
    except web.HTTPError as error:
        print(error.status)
"""


@pytest.mark.long
def test_beyond_loopback_it_needs_a_token(updates, tmp_path):
    with contextlib.closing(Island(tmp_path)) as island:
        island.start()
        serve = *COMMAND, "serve", updates[0], "--host=0.0.0.0", "--port=8000"
        assert "`slotrain serve` takes it from SLOTRAIN_TOKEN" in island.run(*serve, status=2)
        process, log = island.launch(*serve, SLOTRAIN_TOKEN="sesame", TMPDIR=tmp_path)
        wait_until(lambda: "http://0.0.0.0:8000" in log.read_text() or process.poll())
        answers = island.run(sys.executable, "-c", ASK, f"http://{SUBNET}.1:8000")
        assert answers.split() == ["200", "401"]


def test_a_start_that_cannot_work_is_explained(updates, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = slotrain("serve", updates[0], f"--port={taken.getsockname()[1]}", status=1)
    assert "the port is taken" in done.stderr
    assert "no such folder" in slotrain("serve", tmp_path / "typo", "--port=0", status=2).stderr
    shutil.copytree(updates[0], tmp_path / "broken")
    assert "no model.json" in slotrain("serve", tmp_path, "--port=0", status=2).stderr
    damage(tmp_path / "broken")
    done = slotrain("serve", tmp_path / "broken", "--port=0", status=2)
    assert "is damaged" in done.stderr and not done.stdout


def test_the_extra_is_asked_for_and_only_serve_imports_it():
    script = """
import sys
from slotrain import Predictor
from slotrain.trainer.cli.main import main
assert not {"httptools", "orjson", "prometheus_client", "starlette", "uvicorn"} & set(sys.modules)
sys.modules["uvicorn"] = None
main()
"""
    command = [sys.executable, "-P", "-c", script, "serve", "model"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
    assert done.stderr == "error: serve needs: pip install 'slotrain[serve]'\n"


def test_a_plain_run_shares_its_tables_and_never_runs_its_pipe_command(expected, tmp_path):
    pipe = f"data.pipe_command=touch {tmp_path / 'ran'}; cat"
    publish_days(tmp_path, 1, pipe, "model.embedding_dim=64", items=10**6, rows=20_000)
    (tmp_path / "ran").unlink()
    shutil.rmtree(tmp_path / "run/published")
    with Served(tmp_path / "run", "--processes=2") as served:
        maps = [
            one
            for worker in served.workers()
            for one in worker.memory_maps()
            if "model/tables/weights" in one.path
        ]
        size = sum(file.stat().st_size for file in tmp_path.glob("run/model/tables/weights-*"))
        assert sum(one.rss for one in maps) > 1.9 * size > 8e6
        assert sum(one.pss for one in maps) < 1.1 * size
        assert served.score() == expected(tmp_path / "run")
    assert not (tmp_path / "ran").exists()
