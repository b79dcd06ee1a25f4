"""`slotrain serve` in a process of its own, and a run that publishes when it is told to."""

import contextlib
import http.client
import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from slotrain import run_job
from tests.support.jobs import COMMAND, is_running, wait_until

#: The greatest key, and two that differ only in bits which a float lacks.
USERS = [2**64 - 1, 2**63 + 1, 2**63 + 2, 7]
#: A slot's name that Prometheus must escape.
ODD = 'ci"ty\\'
SLOTS = [
    {"name": "click", "kind": "label"},
    {"name": "price", "kind": "dense"},
    {"name": "user", "kind": "sparse"},
    {"name": ODD, "kind": "sparse"},
    {"name": "item", "kind": "sparse", "column": "item_id"},
    {"name": "tags", "kind": "sparse", "separator": "|"},
]
CONTEXT = {"user": USERS[1], ODD: "Oslo"}
COLUMNS = {
    "price": [0.5, None, 2, 1.5],
    "item_id": [1, 2, 3, 10**6],
    "tags": [["a", "b"], [], ["c"], ["a", "b", "c"]],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
REQUEST = {"context": CONTEXT, "columns": COLUMNS}


def publish_days(folder, days, *overrides, seed=0, items=20, rows=128, slots=SLOTS, **sections):
    """Run a follow job, and return its updates in order."""
    random = np.random.default_rng(seed)
    for day in range(days):
        lines = ['click,buy,price,user,"ci""ty\\",item_id,tags']
        for user, item in random.integers([len(USERS), items], size=(rows, 2)):
            tags, city = "|".join("abc"[: item % 4]), ["Oslo", "Rome"][item % 2]
            lines.append(f"{user % 2},{item % 2},{item % 5},{USERS[user]},{city},{item},{tags}")
        (part := folder / f"days/{day:04}").mkdir(parents=True)
        (part / "part.csv").write_text("\n".join(lines) + "\n")
        (part / "_SUCCESS").touch()
    job = {
        "output": str(folder / "run"),
        "data": {"format": "csv", "train": str(folder / "days"), "slots": slots},
        "model": {"name": "dnn", "hidden": [8]},
        "train": {"batch_size": rows // 2, "workers": 1, "optimizer": {"lr": 0.05}},
        "follow": {"idle_minutes": 0, "full_every": 4, "gate": None},
    }
    run_job(job | sections, overrides)
    return sorted((folder / "run/published").iterdir(), key=lambda path: path.name[-6:])


def publish(run, *updates):
    """Copy them into a run's output as a job would write them, with the manifest last."""
    for update in updates:
        target = run / "published" / update.name
        shutil.copytree(update, target, ignore=shutil.ignore_patterns("model.json"))
        shutil.copyfile(update / "model.json", target / "partial")
        (target / "partial").rename(target / "model.json")


def damage(update):
    file = next(update.glob("tables/weights-*"))
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


class Served:
    def __init__(self, model, *options, wait=True, **variables):
        self._stack = contextlib.ExitStack()
        #: Its folder for temporary files.
        self.scratch = Path(variables.get("TMPDIR") or self._temporary())
        self._log = self._temporary() / "log"
        self.headers, self._family = {}, set()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", str(model), "--port=0", *map(str, options)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"TMPDIR": str(self.scratch)} | variables,
            )
        try:
            if wait:
                self.await_url()
        except BaseException:
            self.__exit__()
            raise

    def _temporary(self):
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory()))

    def await_url(self):
        is_told = select.select([self.process.stdout], [], [], 300)[0]
        self.url = self.process.stdout.readline().strip() if is_told else ""
        assert self.url, self.log
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port
        self.workers()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        with self._stack, self.process:
            self.workers()
            self.process.kill()
            for worker in self._family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._log.read_text()

    def workers(self):
        if self.process.poll() is not None:
            return []
        self._family.update(found := psutil.Process(self.process.pid).children())
        return found

    def await_end(self):
        """Of all its processes. Returns the first one's status."""
        status = self.process.wait(120)
        wait_until(lambda: not any(is_running(worker.pid) for worker in self._family))
        return status

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(*self.address, timeout=120))

    def raw(self, data=b""):
        connection = socket.create_connection(self.address, timeout=120)
        connection.sendall(data)
        return connection

    def ask(self, path, body=None, headers=None, over=None):
        """The status and the reply. With a body it is a POST."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.nullcontext(over) if over else self.connect() as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, self.headers | (headers or {}))
            reply = connection.getresponse()
            is_json = reply.headers["content-type"] == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode()

    def score(self, request=REQUEST, **how):
        status, reply = self.ask("/score", request, **how)
        assert status == 200, reply
        return reply

    def metric(self, name, **labels):
        """The sum of the samples with these labels."""
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"slotrain_{name}" and labels.items() <= sample.labels.items()
        )


def reply_on(connection):
    """Of a request that was written to a socket by hand."""
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read().decode()


def client_of(server):
    return contextlib.closing(triton.InferenceServerClient(server.url.removeprefix("http://")))


def inputs_of(tensors, binary=True):
    return [
        triton.InferInput(name, own.shape, np_to_triton_dtype(own.dtype)).set_data_from_numpy(
            own, binary
        )
        for name, own in tensors.items()
    ]
