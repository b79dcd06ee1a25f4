"""Workers' stores on servers. The workers of one relay make one call to each server together."""

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
from numba import types

from slotrain._native import F32, I64
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.faults import AbortedError, StoreError
from slotrain.pserver.kernels import merges
from slotrain.pserver.kernels.layout import SHARDS
from slotrain.pserver.rpc import wire
from slotrain.pserver.rpc.link import Link
from slotrain.pserver.rpc.remote import RemotePartition
from slotrain.pserver.store import Keys, Pending, Pull, Push, Receipt, Team, Timing
from slotrain.pserver.table.channel import Channel
from slotrain.pserver.table.checks import NO_FLOATS, Shapes, pinned
from slotrain.pserver.table.partition import ServerPart, Sweep
from slotrain.pserver.table.sweep import sweep


def relay_kernels() -> tuple[Any, Any]:
    integer = types.int64
    return (
        pinned(
            merges.merge, integer[::1], integer, types.boolean, types.uint8[::1], *[integer] * 2
        ),
        pinned(merges.collect, integer, integer[:, ::1], types.float32[::1]),
    )


class _Wish(NamedTuple):
    """One worker's exchange, staged in its channel."""

    channel: Channel
    push: Push | None
    pull: Pull | None
    #: The steps that the push covers.
    steps: int


class _Reply(NamedTuple):
    head: messages.ExchangeReply
    rows: F32
    dense: F32


class _Served(NamedTuple):
    receipt: Receipt
    #: For each server, those of its rows and its dense floats.
    addresses: I64
    replies: Sequence[_Reply]


class Relay(Team):
    """An exchange starts when every store that has not left has asked for it."""

    def __init__(
        self,
        config: StoreConfig,
        dial: Callable[[], list[Link]],
        shapes: Shapes,
        stores: int = 1,
        overlaps: bool = True,
    ) -> None:
        """Without `overlaps` the last store to ask makes the call, and saves a thread's waking."""
        self._config, self._dial, self.overlaps = config, dial, overlaps
        self._method = "Exchange" if shapes.counted else "ExchangeRecords"
        self._links = dial()
        servers = len(self._links)
        self._threads = ThreadPoolExecutor(servers, "slotrain-exchange")
        self._merge, self.collect = relay_kernels()
        self._frozen = np.array([table.settings.frozen for table in config.tables], np.uint8)
        self._greeting = messages.ExchangeRequest(worker=secrets.randbits(64)).SerializeToString()
        self._lock, self._closed = threading.Lock(), False
        self._wishes: list[_Wish] = []
        self._refusal: str | None = None
        self._served: Future[_Served] = Future()
        server_of = np.arange(SHARDS) * servers // SHARDS
        self.stores: Sequence[RelayStore] = [
            RelayStore(self, Channel(shapes, server_of, servers)) for _ in range(stores)
        ]
        self.expect_all()

    def expect_all(self) -> None:
        self._expected, self._refusal = len(self.stores), None

    def leave(self) -> None:
        """One store will ask for no more, until `expect_all`."""
        self.ask(None)

    def ask(self, wish: _Wish | None) -> Future[_Served]:
        with self._lock:
            wishes, served = self._wishes, self._served
            if wish is None:
                self._expected -= 1
            elif self._closed or self._refusal is not None:
                raise AbortedError(self._refusal or "the store was closed")
            else:
                if any(link.closed.is_set() for link in self._links):
                    self._links = self._dial()
                wishes.append(wish)
            if not wishes or len(wishes) < self._expected:
                return served
            self._wishes, self._served = [], Future()
            links = self._links
            if self.overlaps:
                self._threads.submit(self._serve, links, wishes, served)
                return served
        self._serve(links, wishes, served)
        return served

    def interrupt(self, reason: str) -> None:
        """Fail the exchange in flight, and the one that is gathering. The next connects anew."""
        with self._lock:
            served, self._wishes, self._served = self._served, [], Future()
            # A store that asked now might wait for one that never will.
            self._refusal = reason if len(self.stores) > 1 else None
            links = self._links
        served.set_exception(AbortedError(reason))
        for link in links:
            link.close(reason)

    def close(self) -> None:
        self._closed = True
        self.interrupt("the store was closed")
        self._threads.shutdown()

    def _serve(self, links: list[Link], wishes: list[_Wish], served: Future[_Served]) -> None:
        try:
            sums = list(_sums(wishes, self._config))
            pulls = [wish for wish in wishes if wish.pull]
            call = functools.partial(self._call, links, sums, pulls)
            replies = self._call_all(links, call)
            # The server that waited least for other workers is the one that held this one up.
            timing = min(Timing(h.barrier_s, h.push_s, h.pull_s) for h, *_ in replies)
            # A repeat changes nothing, and is told of the next sweep or gets its rows.
            while due := max(reply.head.sweep for reply in replies):
                partitions = [RemotePartition(self._config, link) for link in links]
                sweep(partitions, self._config, Sweep(sums[0][0][0].id.generation, due))
                replies = self._call_all(links, call)
            version = min(reply.head.version for reply in replies)
            receipt = Receipt(version, sum(reply.head.missing for reply in replies), timing)
            addresses = np.array([(rows.ctypes.data, d.ctypes.data) for _, rows, d in replies])
            served.set_result(_Served(receipt, addresses, replies))
        except BaseException as failure:
            served.set_exception(failure)

    def _call_all(self, links: list[Link], call: Callable[[int], _Reply]) -> list[_Reply]:
        failures: list[BaseException] = []

        def guarded(server: int) -> _Reply:
            try:
                return call(server)
            except BaseException as failure:
                failures.append(failure)
                # The other calls may be waiting for a step that will never be whole.
                for link in links:
                    link.close(str(failure))
                raise

        others: list[Future[_Reply]] = []
        try:
            others.extend(self._threads.submit(guarded, n) for n in range(1, len(links)))
            return [guarded(0), *(other.result() for other in others)]
        except BaseException as failure:
            cause = failures[0] if failures and isinstance(failure, Exception) else failure
        for link in links:
            link.close(str(cause))
        wait(others)
        raise AbortedError("the store was closed") if self._closed else cause

    def _call(
        self, links: list[Link], sums: list[list[tuple[Push, _Wish]]], pulls: list[_Wish], n: int
    ) -> _Reply:
        kind, parts = messages.ExchangeRequest, [self._greeting]
        own = ServerPart(n, len(links)).dense(self._config.dense_size)
        dense_floats = row_floats = 0
        for terms in sums:
            number = kind.PUSH_FIELD_NUMBER if terms is sums[-1] else kind.EARLIER_FIELD_NUMBER
            parts += wire.field(number, *self._push(terms, n, own))
            if any(push.dense is not None for push, _ in terms):
                dense_floats = own.stop - own.start
        if pulls:
            channels = np.array([wish.channel.address for wish in pulls])
            keys, starts, row_floats, *_ = self._merge(channels, n, False, self._frozen, 0, 0)
            training = any(wish.pull and wish.pull.training for wish in pulls)
            parts += wire.field(
                kind.PULL_FIELD_NUMBER,
                messages.Pull(training=training).SerializeToString(),
                *wire.keys_field(messages.Pull.KEYS_FIELD_NUMBER, Keys(keys, starts)),
            )
        is_large = 4 * (row_floats + dense_floats) + 1024 > wire.MESSAGE_BYTES_MAX
        reply = links[n].call(self._method, b"".join(parts), is_large)
        rows = reply.array("rows", np.float32, 0 if reply.head.sweep else row_floats)
        return _Reply(reply.head, rows, reply.array("dense", np.float32, dense_floats))

    def _push(self, terms: list[tuple[Push, _Wish]], server: int, own: slice) -> list[wire.Part]:
        kind, (generation, step, part) = messages.Push, terms[0][0].id
        denses = [push.dense for push, _ in terms if push.dense is not None]
        channels = np.array([wish.channel.address for _, wish in terms])
        to_add = (own.start, own.stop) if len(denses) > 1 else (0, 0)
        keys, starts, _, *floats, dense = self._merge(channels, server, True, self._frozen, *to_add)
        count = sum(wish.steps for _, wish in terms)
        # Steps that are summed take the learning rate of the last.
        head = kind(generation=generation, step=step, part=part, lr_scale=terms[-1][0].lr_scale)
        head.more = count - 1
        parts = [head.SerializeToString()]
        parts += wire.keys_field(kind.KEYS_FIELD_NUMBER, Keys(keys, starts))
        numbers = kind.GRADIENTS_FIELD_NUMBER, kind.SHOWS_FIELD_NUMBER, kind.CLICKS_FIELD_NUMBER
        for number, values in zip(numbers, floats, strict=True):
            parts += wire.field(number, values)
        if denses:
            parts += wire.field(kind.DENSE_FIELD_NUMBER, dense if denses[1:] else denses[0][own])
        return parts


def _sums(wishes: list[_Wish], config: StoreConfig) -> Iterator[list[tuple[Push, _Wish]]]:
    """The pushes in order, cut into whole subtrees of parts, or into runs of steps."""
    left = sorted(((wish.push, wish) for wish in wishes if wish.push), key=lambda one: one[0].id)
    while left:
        (_, step, part), count = left[0][0].id, 1
        if config.mode == "async":
            while count < len(left) and left[count][0].id[1:] == (step + count, part):
                count += 1
        else:
            while count < len(left) and left[count][0].id[1:] == (step, part + count):
                count += 1
            span = part & -part or 1 << config.workers.bit_length()
            while min(span, config.workers - part) > count:
                span //= 2
            count = min(span, count)
        yield left[:count]
        left = left[count:]


class RelayStore:
    def __init__(self, relay: Relay, channel: Channel) -> None:
        self._relay, self._channel, self.overlaps = relay, channel, relay.overlaps
        self._last: _Exchange | None = None

    def exchange(self, push: Push | None, pull: Pull | None, steps: int = 1) -> Pending:
        # An earlier one needs its plans until it is over. Its own caller is told of a failure.
        if self._last and not self._last.is_over:
            with contextlib.suppress(StoreError):
                self._last.wait()
        self._last = None
        self._channel.stage(push, pull)
        served = self._relay.ask(_Wish(self._channel, push, pull, steps))
        self._last = _Exchange(self._relay, self._channel, served, push, pull)
        return self._last

    def close(self) -> None:
        self._relay.close()


class _Exchange:
    def __init__(
        self,
        relay: Relay,
        channel: Channel,
        served: Future[_Served],
        push: Push | None,
        pull: Pull | None,
    ) -> None:
        self._relay, self._channel, self._served = relay, channel, served
        self._dense = NO_FLOATS if push is None or push.dense is None else push.dense
        self._pull = pull  # whose rows the plan points at
        self.is_over = False

    def wait(self) -> Receipt:
        try:
            receipt, addresses, _ = self._served.result()
            if not self.is_over:
                self._relay.collect(self._channel.address, addresses, self._dense)
            return receipt
        except KeyboardInterrupt:
            self._relay.interrupt("the exchange was interrupted")
            wait([self._served])
            raise
        finally:
            self.is_over = True
