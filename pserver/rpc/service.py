"""The calls of `proto/pserver.proto`, from bytes to bytes. It knows no transport."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import pydantic
from google.protobuf.message import DecodeError

from slotrain._native import U64
from slotrain.errors import first_fault
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.faults import BadRequestError, OutOfTurnError, OverBudgetError
from slotrain.pserver.kernels.layout import SHARDS
from slotrain.pserver.rpc import wire
from slotrain.pserver.store import Keys, Pull, Push, PushId
from slotrain.pserver.table.channel import Channel, Summed, stage_kernel
from slotrain.pserver.table.checks import Shapes
from slotrain.pserver.table.cuts import View
from slotrain.pserver.table.log import check_folder
from slotrain.pserver.table.partition import Partition, ServerPart, Sweep, exchange_kernel
from slotrain.pserver.table.records import HashRange
from slotrain.pserver.table.tables import checked_range

#: Channels that are kept for more workers than the job has, such as those that evaluate.
_SPARE_CHANNELS = 8


class Service:
    def __init__(self, budget_bytes: int | None = None, disk: str | None = None) -> None:
        self._budget_bytes, self._disk = budget_bytes, disk
        if disk is not None:
            check_folder(disk)
        self._opening = threading.Lock()
        self._store: _OpenStore | None = None

    def call(self, method: str, store_id: str | None, content: bytes) -> bytes:
        if method == "InPieces" or method not in wire.SERVICE.methods_by_name:
            raise BadRequestError(f"there is no call {method!r}")
        kind = wire.SERVICE.methods_by_name[method].input_type.name
        store = self._store
        try:
            request = wire.parsed(kind, content)
            if method == "Open":
                reply = self._open(request)
            elif store is None or store.id != store_id:
                raise OutOfTurnError(
                    "it has not opened this store; was it restarted, or opened by another?"
                )
            else:
                reply = store.calls[method](request)
        except DecodeError:
            raise BadRequestError(f"the request is not a message of type {kind}") from None
        if reply is None or isinstance(reply, bytes):
            return reply or b""
        return bytes(reply.SerializeToString())

    @property
    def partition(self) -> Partition:
        if (store := self._store) is None:
            raise OutOfTurnError("it has not opened a store; was it restarted?")
        return store.partition

    def close(self) -> None:
        with self._opening:
            if self._store:
                self._store.partition.abort("the server was stopped")
            self._store = None

    def _open(self, request: messages.OpenRequest) -> Any:
        try:
            config = StoreConfig.model_validate_json(request.config_json)
        except pydantic.ValidationError as error:
            raise BadRequestError(first_fault(error, "config_json")) from None
        part = ServerPart(request.number, request.servers)
        if not part.number < part.servers <= SHARDS:
            raise BadRequestError(f"it cannot be server {part.number} of {part.servers}")
        store_id = hashlib.sha256(f"{part}{config.model_dump_json()}".encode()).hexdigest()[:16]
        if config.disk:
            raise BadRequestError("config_json: a server takes its folder from --disk alone")
        config = config.model_copy(update={"disk": self._disk})
        if self._budget_bytes:
            budget = min(self._budget_bytes, config.budget_bytes or self._budget_bytes)
            config = config.model_copy(update={"budget_bytes": budget})
        stage_kernel()
        exchange_kernel()
        with self._opening:
            if self._store and self._store.id != store_id:
                held = self._store.partition
                if any(stats.keys or stats.waiting for stats in held.stats().tables):
                    differing = [
                        name for name, value in config if getattr(held.config, name) != value
                    ]
                    raise OutOfTurnError(
                        f"it holds keys as server {held.part.number} of {held.part.servers}"
                        + (f", with other settings ({', '.join(differing)})" if differing else "")
                        + "; give the same settings and addresses, or restart it"
                    )
                held.abort("the server was opened with other settings")
                self._store = None
            self._store = self._store or _OpenStore(store_id, Partition(config, part))
        return messages.OpenReply(store_id=store_id, has_disk=bool(self._disk))


class _OpenStore:
    def __init__(self, store_id: str, partition: Partition) -> None:
        self.id, self.partition = store_id, partition
        self._idle_channels: OrderedDict[tuple[int, bool], Channel] = OrderedDict()
        self._channels_lock = threading.Lock()
        self.calls: dict[str, Callable[[Any], Any]] = {
            "Exchange": lambda request: self._exchange(request, records=False),
            "ExchangeRecords": lambda request: self._exchange(request, records=True),
            "Prefetch": lambda request: partition.prefetch(
                Keys(
                    wire.array(request.values, np.uint64, "values"),
                    wire.array(request.starts, np.int64, "starts"),
                )
            ),
            "StartAt": lambda request: partition.start_at(request.generation, request.step),
            "Abort": lambda request: partition.abort(wire.clipped(request.reason)),
            "SetDense": lambda request: partition.set_dense(
                wire.array(request.weights, np.float32, "weights")
            ),
            "GetDense": lambda _: messages.Dense(weights=partition.get_dense().tobytes()),
            "Count": lambda _: wire.stats_message(partition.stats()),
            "Clear": lambda request: partition.clear(wire.stats_in(request)),
            "Cut": self._cut,
            "Export": self._export,
            "Release": lambda request: partition.release(request.view.cut, _hash_range(request)),
            "Insert": self._insert,
            "Expire": lambda request: wire.stats_message(partition.expire(_sweep(request))),
            "Rank": self._rank,
            "Remove": self._remove,
            "EndSweep": lambda request: partition.end_sweep(_sweep(request)),
        }

    def _exchange(self, request: wire.Viewed, records: bool) -> bytes:
        partition, name = self.partition, (request.head.worker, records)
        shapes = partition.record_shapes if records else partition.shapes
        if request.has("earlier") and (records or not request.has("push")):
            raise BadRequestError("earlier pushes go only with the push of an Exchange")
        if len(request.all("earlier")) >= partition.config.workers:
            raise BadRequestError(f"more pushes came than the {partition.config.workers} workers")
        earlier = [_push(wire.Viewed(messages.Push, one), shapes) for one in request.all("earlier")]
        push, count, pull = None, 1, None
        if request.has("push"):
            push, count = _push(request.message("push", messages.Push), shapes)
        if request.has("pull"):
            pull = _pull(request.message("pull", messages.Pull), shapes)
        pushes = push, *(one.push for one in earlier)
        has_dense = any(one and one.dense is not None for one in pushes)
        dense = np.empty(shapes.dense_size, np.float32) if has_dense else None
        # Taken out while in use, so that a repeat that overtakes its original gets another.
        with self._channels_lock:
            channel = self._idle_channels.pop(name, None)
        channel = channel or partition.channel(records)
        if records:
            outcome = partition.exchange_records(channel, push, pull, count)
        else:
            outcome = partition.exchange(channel, push, pull, dense, count, earlier)
        with self._channels_lock:
            self._idle_channels[name] = channel
            if len(self._idle_channels) > partition.config.workers + _SPARE_CHANNELS:
                self._idle_channels.popitem(last=False)
        kind, (version, missing, sweep, timing) = messages.ExchangeReply, outcome
        reply = kind(version=version, missing=missing, sweep=sweep, **timing._asdict())
        parts = [reply.SerializeToString()]
        if pull is not None and not sweep:
            parts += wire.field(kind.ROWS_FIELD_NUMBER, pull.rows)
        if dense is not None:
            parts += wire.field(kind.DENSE_FIELD_NUMBER, dense)
        return b"".join(parts)

    def _check_own(self, hashes: U64) -> None:
        part = self.partition.part
        if len(hashes) and not part.first <= int(hashes.min()) <= int(hashes.max()) <= part.last:
            raise BadRequestError(f"a key is not for server {part.number} of {part.servers}")

    def _export(self, request: messages.ExportRequest) -> messages.Records:
        table, waiting = request.selection.table, request.selection.waiting
        tables = self.partition.tables
        view, size = View(request.view.cut, request.view.since), tables.cell_count(table, waiting)
        changed = tables.cuts.changed_since(view.since)
        size = (8 + 4 * size) * (tables.count(table, waiting) if changed is None else changed)
        _check_reply(size >> min(request.bits, 64))
        records, removed = self.partition.export_cut(table, waiting, _hash_range(request), view)
        reply = wire.records_message(records)
        reply.removed = removed.tobytes()
        return reply

    def _cut(self, request: messages.View) -> messages.CutReply:
        stats, held, changed = self.partition.cut(View(request.cut, request.since))
        return messages.CutReply(census=wire.stats_message(stats), held=held, changed=changed)

    def _insert(self, request: messages.InsertRequest) -> None:
        table, waiting = request.selection.table, request.selection.waiting
        records = wire.records_in(request.records, self.partition.tables.cell_count(table, waiting))
        self._check_own(records.hashes)
        self.partition.insert(table, waiting, records, request.expected)

    def _rank(self, request: messages.RankRequest) -> messages.Ranks:
        table, waiting = request.selection.table, request.selection.waiting
        _check_reply(16 * request.count)
        pairs = self.partition.lowest(_sweep(request.sweep), table, waiting, request.count)
        return messages.Ranks(pairs=pairs.tobytes())

    def _remove(self, request: messages.RemoveRequest) -> None:
        table, waiting = request.selection.table, request.selection.waiting
        hashes = wire.array(request.hashes, np.uint64, "hashes")
        self.partition.remove(_sweep(request.sweep), table, waiting, hashes)


def _push(message: wire.Viewed, shapes: Shapes) -> Summed:
    head, keys = message.head, wire.keys_in(message.message("keys", messages.Keys))
    count, floats = shapes.measure(keys)
    push = Push(
        PushId(head.generation, head.step, head.part),
        keys,
        message.array("gradients", np.float32, floats),
        message.array("shows", np.float32, count * shapes.counted),
        message.array("clicks", np.float32, count * shapes.counted),
        head.lr_scale if head.HasField("lr_scale") else 1.0,
        message.array("dense", np.float32) if message.has("dense") else None,
    )
    return Summed(push, 1 + head.more)


def _pull(message: wire.Viewed, shapes: Shapes) -> Pull:
    keys = wire.keys_in(message.message("keys", messages.Keys))
    _, floats = shapes.measure(keys)
    _check_reply(4 * floats)
    return Pull(keys, np.empty(floats, np.float32), message.head.training)


def _hash_range(request: messages.ExportRequest) -> HashRange:
    return checked_range(HashRange(request.bits, request.number))


def _sweep(message: messages.Sweep) -> Sweep:
    return Sweep(message.generation, message.steps)


def _check_reply(size_bytes: int) -> None:
    if size_bytes > wire.CALL_BYTES_MAX:
        raise OverBudgetError(
            f"the reply would have {size_bytes:,} bytes; the most is {wire.CALL_BYTES_MAX:,}"
        )
