"""`slotrain serve` on one core: against the call in process, and under updates at full load.

python benchmarks/endpoint.py [--keys 10000000] [--seconds 60]
"""

import argparse
import contextlib
import itertools
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from common import SLOTRAIN, table
from serving import SPARSE, standard_job, table_of

from slotrain import Predictor, run_job
from slotrain._native import U64

ROWS, CLIENTS, DELTA_ROWS, ROUND = 500, 8, 1024, 50
IN_CONTEXT = ["dense", *(f"C{number + 1}" for number in range(SPARSE // 2))]


def train(folder: Path, keys: U64, deltas: int) -> list[Path]:
    """A follow job's updates: all keys, and then some of them again for each delta."""
    random = np.random.default_rng(1)
    for day in range(deltas + 1):
        (part := folder / f"days/{day:04}").mkdir(parents=True)
        rows = keys[random.integers(len(keys), size=DELTA_ROWS)] if day else keys
        pq.write_table(table_of(rows), part / "rows.parquet")
        (part / "_SUCCESS").touch()
    follow = {"idle_minutes": 0, "full_every": 200, "gate": None}
    job = standard_job(folder, folder / "days") | {"follow": follow}
    print(f"{run_job(job)['keys']:,} keys", flush=True)
    return sorted((folder / "run/published").iterdir(), key=lambda path: path.name[-6:])


def draw(keys: U64, random: Any) -> tuple[pa.Table, dict[str, Any], bytes]:
    """One request's rows and context, and the two as JSON. Its keys are drawn uniformly."""
    places = random.integers(0, len(keys), (ROWS, SPARSE))
    whole = table_of(np.take_along_axis(keys, places, axis=0)).drop_columns("label")
    rows, context = whole.drop_columns(IN_CONTEXT), whole.select(IN_CONTEXT)[:1].to_pylist()[0]
    return rows, context, orjson.dumps({"context": context, "columns": rows.to_pydict()})


@contextlib.contextmanager
def serving(run: Path) -> Iterator[tuple[str, psutil.Process]]:
    """It inherits this process's core. Gives its address and its worker."""
    command = [*SLOTRAIN, "serve", run, "--port=0"]
    with tempfile.TemporaryFile("w+") as log:
        try:
            with psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
                try:
                    url = server.stdout.readline().strip()
                    yield url.removeprefix("http://"), server.children()[0]
                finally:
                    server.terminate()
        finally:
            log.seek(0)
            sys.stderr.writelines(line for line in log if not line.startswith("serving "))


class Client:
    """One connection. `http.client` would take as long over a request as the server's HTTP."""

    def __init__(self, address: str) -> None:
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")

    def post(self, body: bytes) -> tuple[int, Any]:
        head = b"POST /score HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
        self._socket.sendall(head + body)
        status = int(self._replies.readline().split()[1])
        headers = dict(line.split(b":", 1) for line in iter(self._replies.readline, b"\r\n"))
        return status, orjson.loads(self._replies.read(int(headers[b"content-length"])))


def latencies(model: Path, address: str, requests: list[Any], worker: psutil.Process) -> None:
    """In alternating rounds. The client shares the core, and parses the reply as it is timed."""
    predictor, connection = Predictor(model), Client(address)
    ways = {
        "In process": lambda rows, context, _: predictor.predict(rows, context=context),
        "Over HTTP": lambda _, __, body: connection.post(body)[1]["scores"],
    }
    np.testing.assert_allclose(*(way(*requests[0]) for way in ways.values()), atol=1e-6)
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    used, before = dict.fromkeys(ways, 0.0), sum(worker.cpu_times())
    for start, (name, way) in itertools.product(range(0, len(requests), ROUND), ways.items()):
        used[name] -= time.process_time()
        for request in requests[start : start + ROUND]:
            began = time.perf_counter()
            way(*request)
            seconds[name].append(time.perf_counter() - began)
        used[name] += time.process_time()
    used["Over HTTP"] += sum(worker.cpu_times()) - before
    own, served = (
        1000 * np.array([*np.percentile(seconds[name], [50, 99]), used[name] / len(requests)])
        for name in ways
    )
    lines = [
        [name, *(f"{ms:.2f} ms" for ms in one)]
        for name, one in zip(ways, (own, served), strict=True)
    ]
    lines.append(["Ratio", *(f"{ratio:.2f}x" for ratio in served / own)])
    print(
        table([f"{ROWS} candidates", "Median", "99th percentile", "CPU, mean"], lines), flush=True
    )


def load(address: str, bodies: list[bytes], deltas: list[Path], published: Path) -> None:
    """Each client asks again as soon as it has an answer."""
    end = (began := time.monotonic()) + len(deltas) + 1

    def ask(_: int) -> list[tuple[Any, int, float]]:
        connection, replies, turns = Client(address), [], itertools.cycle(bodies)
        while (asked := time.monotonic()) < end:
            status, reply = connection.post(next(turns))
            is_whole = status == 200 and len(reply["scores"]) == ROWS and all(reply["scores"])
            replies.append((is_whole, reply.get("steps"), time.monotonic() - asked))
        return replies

    with ThreadPoolExecutor(CLIENTS) as pool:
        asking = pool.map(ask, range(CLIENTS))
        for second, delta in enumerate(deltas, 1):
            time.sleep(max(began + second - time.monotonic(), 0))
            delta.rename(published / delta.name)
        whole, steps, seconds = zip(*itertools.chain(*asking), strict=True)
    metrics = urllib.request.urlopen(f"http://{address}/metrics").read().decode()
    refused = re.findall(r"^slotrain_refused_updates_total (\d+)", metrics, re.MULTILINE)[0]
    median, tail = 1000 * np.percentile(seconds, [50, 99])
    print(
        f"{CLIENTS} clients for {end - began:.0f} s: {len(whole):,} requests,"
        f" {whole.count(False)} errors, median {median:.1f} ms, p99 {tail:.1f} ms;"
        f" {len(set(steps)) - 1} of {len(deltas)} deltas seen in answers, {refused} refused"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=60)
    options, random = parser.parse_args(), np.random.default_rng(0)
    keys = random.integers(0, 2**64, (-(-options.keys // SPARSE), SPARSE), np.uint64)
    requests = [draw(keys, random) for _ in range(options.calls)]
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        full, *deltas = train(Path(scratch), keys, options.seconds)
        (published := Path(scratch, "live/published")).mkdir(parents=True)
        full = full.rename(published / full.name)
        os.sync()
        os.sched_setaffinity(0, cores[:1])
        with serving(published) as (address, worker):
            latencies(full, address, requests, worker)
            os.sched_setaffinity(0, cores[-1:])
            before = worker.memory_info()
            load(address, [body for *_, body in requests], deltas, published)
            sizes = ((one.rss - one.shared) >> 20 for one in (before, worker.memory_info()))
            print("the worker's own memory: {} MiB before, {} MiB after".format(*sizes))


if __name__ == "__main__":
    main()
