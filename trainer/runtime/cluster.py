"""Cluster mode: readers, worker processes and servers as Ray actors."""

import contextlib
import dataclasses
import functools
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import ray

from slotrain._calls import Result
from slotrain._memory import Room
from slotrain._ray.actors import Actor, LostError, Reservation, Role, working_nodes
from slotrain._ray.internals import draining_nodes
from slotrain._ray.supervisor import Supervisor
from slotrain._threads import Process
from slotrain.dataset.readers.actors import ReaderActors
from slotrain.errors import SlotrainError
from slotrain.pserver import faults
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.rpc.client import JobParameters, RemoteParameters
from slotrain.pserver.rpc.remote import Peers
from slotrain.pserver.snapshots.shares import Servers
from slotrain.pserver.table.partition import Partition
from slotrain.pserver.table.push_order import Applied
from slotrain.pserver.warming import warm_up
from slotrain.trainer.config.spec import Cluster
from slotrain.trainer.runtime.base import Runtime, with_common_precision
from slotrain.trainer.runtime.crew import Crew, node_of
from slotrain.trainer.runtime.gauges import Gauges
from slotrain.trainer.runtime.resources import check_fits, shortage, with_worker_gpus
from slotrain.trainer.runtime.server_host import ServerHost
from slotrain.trainer.runtime.warming import warm_up_workers
from slotrain.trainer.worker.process import Poll, Salvage, WorkerProcess
from slotrain.trainer.worker.replica import Recipe

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0
#: What a lost or silent process leads to. Any other fault would only repeat.
_PASSING = (
    LostError,
    faults.UnreachableError,
    faults.DeadlineError,
    faults.AbortedError,
    faults.OutOfTurnError,
)


class _EvictedError(LostError):
    """Servers are to move off draining nodes, by way of a checkpoint that was just saved."""

    def __init__(self, servers: list[Actor[ServerHost]]) -> None:
        super().__init__(f"moving {', '.join(map(str, servers))} off a node that is draining")
        self.servers = servers


class ClusterRuntime(Runtime):
    def __init__(self, cluster: Cluster, private: bool, name: str) -> None:
        self._gauges = Gauges(name)
        self._cluster, self._private = cluster, private
        self._access = secrets.token_urlsafe(32), cluster.tls
        self._supervisor = Supervisor(
            cluster.timeout_s, cluster.start_timeout_s, cluster.max_restarts
        )
        reserves = Reservation(**dict(cluster.resources.reader))
        self.readers = ReaderActors(self._supervisor, cluster.readers, reserves)
        self._connected = False
        #: How long polls have waited for any worker's progress.
        self._stalled_s = 0.0
        self._look_at, self._workers_should_move = 0.0, False
        self._server_nodes: dict[Actor[ServerHost], str] = {}
        self._evicted: list[Actor[ServerHost]] = []

    def cores(self) -> int:
        return int(ray.cluster_resources().get("CPU", 1))

    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def launch(self, recipe: Recipe, config: StoreConfig) -> None:
        if recipe.gpus:
            self._cluster = with_worker_gpus(self._cluster)
        cluster, self.workers = self._cluster, config.workers
        self._recipe, self._config = recipe, config
        self._crew = Crew(self._supervisor, cluster, self.workers)
        if self._private:
            check_fits(cluster, self._crew.first_shares)
        self._crew.start()
        self._carried = dict(self._crew.carried.items())
        server = Role("server", Reservation(**dict(cluster.resources.server)))
        self._servers = self._supervisor.start([server] * cluster.servers, ServerHost)
        # While the actors start, this finds out whether the machine has kernels to compile.
        warm_up(config, remote=True)
        warm_up_workers(recipe, config, remote=True)
        self._await_start()

    def connect(self) -> None:
        self._await_start()
        self._hang_up()
        access = *self._access, self._cluster.server_ports, self._config.disk
        self._addresses = self._wait(one.submit(ServerHost.serve, *access) for one in self._servers)
        nodes = self._wait(one.submit(node_of) for one in self._servers)
        self._server_nodes, self._evicted = dict(zip(self._servers, nodes, strict=True)), []
        own = RemoteParameters(self._config, self._addresses, *self._access)
        own.use_hosts([functools.partial(_on_server, one, own.peers) for one in self._servers])
        self.parameters, self._peers, self._connected = own, own.peers, True
        self._join()

    def _join(self) -> None:
        # Asked each time, since a replacement may land on another kind of machine.
        self._recipe = recipe = with_common_precision(
            self._recipe, lambda: self.call(WorkerProcess.has_bf16)
        )
        parameters = functools.partial(JobParameters, self._config, self._addresses, *self._access)
        alone, self._stalled_s, self._workers_should_move = len(self._carried) == 1, 0.0, False
        shared = parameters, alone
        self._wait(
            one.submit(
                WorkerProcess.join, _seen_by(own, one.role.reserves.gpus, recipe), own, *shared
            )
            for one, own in self._crew.carried.items()
        )

    def poll(self, wait_s: float) -> list[Poll]:
        polls = super().poll(wait_s)
        reports = [report for poll in polls for report in poll.reports]
        self._gauges.update(reports, self.restarts, self.table_stats)
        # Any wait within a step has the store's deadline. Past twice that, a worker is stuck even
        # if it answers.
        self._stalled_s = 0.0 if reports else self._stalled_s + wait_s
        if self._stalled_s > (limit_s := 2 * self._config.timeout_s):
            for actor, poll in zip(self._crew.carried, polls, strict=True):
                if poll.training:
                    self._supervisor.give_up(actor, f"its steps took over {limit_s:g} s")
        return polls

    def rooms(self) -> list[tuple[int, Room]]:
        # It is asked before training can recover. `connect` meets the same loss, and then it can.
        with contextlib.suppress(*_PASSING):
            return super().rooms()
        return []

    def wants_change(self) -> bool:
        if time.monotonic() >= self._look_at:
            warm_up = functools.partial(warm_up_workers, self._recipe, self._config, True)
            self._workers_should_move = self._crew.should_change(warm_up)
            leaving = draining_nodes() - working_nodes().keys()
            self._evicted += [one for one, node in self._server_nodes.items() if node in leaving]
            self._server_nodes = {s: n for s, n in self._server_nodes.items() if n not in leaving}
            self._look_at = time.monotonic() + _LOOK_EVERY_S
        return self._workers_should_move or bool(self._evicted)

    def eviction(self) -> SlotrainError | None:
        servers, self._evicted = self._evicted, []
        return _EvictedError(servers) if servers else None

    def halt(self, failure: SlotrainError | None) -> list[Salvage]:
        if failure and self._needs_rollback(failure):
            raise failure
        survivors = self._stop_workers(WorkerProcess.salvage)
        if failure and self._needs_rollback(failure):
            raise failure
        return [one for one in survivors if one]

    def regroup(self, failure: SlotrainError | None, generation: int) -> list[Applied]:
        self._supervisor.count_losses(failure, "Regrouping")
        self._change_crew(waits=failure is not None)
        self._join()
        return self._on_partitions(Partition.resume, generation)

    def repeat(self, step: int) -> None:
        self._on_partitions(Partition.repeat, step)

    def repair(self, failure: SlotrainError) -> int:
        if not isinstance(failure, _PASSING):
            raise failure
        supervisor, reached = self._supervisor, self._stop_workers(WorkerProcess.rows_reached)
        evicted = failure.servers if isinstance(failure, _EvictedError) else []
        if evicted:
            log.warning("%s", failure)
        supervisor.count_losses(None if evicted else failure, "Rolling back")
        for server in self._servers:
            if server in evicted or supervisor.lost(server):
                supervisor.restart(server)
        self._change_crew(waits=True)
        return max(reached, default=0)

    def _needs_rollback(self, failure: SlotrainError) -> bool:
        is_server_lost = any(map(self._supervisor.lost, self._servers))
        return is_server_lost or not isinstance(failure, _PASSING)

    def _stop_workers(self, then: Callable[[WorkerProcess], Result]) -> list[Result]:
        if self._connected:
            self.parameters.abort("the workers are being stopped")
        answers, members = self._supervisor.answers, self._crew.carried
        answers({one: one.interrupt(WorkerProcess.stop) for one in members}, "stop")
        found = answers({one: one.submit(_settled, then) for one in members}, "stop")
        self._supervisor.ping()
        return found

    def _change_crew(self, waits: bool) -> None:
        self._crew.change(waits)
        self._carried = dict(self._crew.carried.items())

    def _on_partitions(
        self, method: Callable[[Partition, int], Result], value: int
    ) -> list[Result]:
        """It does not queue behind a checkpoint that the servers are writing."""
        work = functools.partial(ServerHost.work, peers=self._peers, work=_on_partition)
        return self._wait(
            server.interrupt(functools.partial(work, values=(server.index, method, value)))
            for server in self._servers
        )

    def processes(self) -> list[Process]:
        return self._supervisor.processes()

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts

    def close(self) -> None:
        try:
            self._hang_up()
        finally:
            self._supervisor.close()

    def _wait(self, calls: Iterable[Future[Result]]) -> list[Result]:
        return self._supervisor.wait(calls)

    def _await_start(self) -> None:
        if unplaced := self._supervisor.await_start():
            raise shortage(str(unplaced), self._cluster, self._crew.first_shares)

    def _hang_up(self) -> None:
        if self._connected:
            self._connected = False
            self.parameters.close()


def _on_server(
    server: Actor[ServerHost], peers: Peers, work: Callable[..., Any], *values: Any
) -> Future[Any]:
    """To a snapshot, a lost actor is a server that cannot be reached, and no fault of the disk."""
    reply: Future[Any] = Future()

    def pass_on(call: Future[Any]) -> None:
        if (failure := call.exception()) is None:
            reply.set_result(call.result())
        else:
            is_lost = isinstance(failure, LostError)
            reply.set_exception(faults.UnreachableError(str(failure)) if is_lost else failure)

    server.submit(ServerHost.work, peers, work, values).add_done_callback(pass_on)
    return reply


def _on_partition(
    servers: Servers, number: int, method: Callable[[Any, int], Result], value: int
) -> Result:
    return method(servers.partitions[number], value)


def _seen_by(workers: range, reserved: int, recipe: Recipe) -> Recipe:
    """Ray shows an actor only the GPUs that it has reserved. Workers that it took in share them."""
    gpus = {n: (n - workers.start) % reserved for n in workers if n in recipe.gpus}
    return dataclasses.replace(recipe, gpus=gpus)


def _settled(process: WorkerProcess, then: Callable[[WorkerProcess], Result]) -> Result:
    """A worker's own fault ends the run, whatever was seen first."""
    with contextlib.suppress(*_PASSING):
        process.settle()
    return then(process)
