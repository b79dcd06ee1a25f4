from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("config_json", "number", "servers")
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    config_json: str
    number: int
    servers: int
    def __init__(self, config_json: _Optional[str] = ..., number: _Optional[int] = ..., servers: _Optional[int] = ...) -> None: ...

class OpenReply(_message.Message):
    __slots__ = ("store_id", "has_disk")
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    HAS_DISK_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    has_disk: bool
    def __init__(self, store_id: _Optional[str] = ..., has_disk: _Optional[bool] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("values", "starts")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    starts: bytes
    def __init__(self, values: _Optional[bytes] = ..., starts: _Optional[bytes] = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("generation", "step", "part", "keys", "gradients", "shows", "clicks", "lr_scale", "dense", "more")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    SHOWS_FIELD_NUMBER: _ClassVar[int]
    CLICKS_FIELD_NUMBER: _ClassVar[int]
    LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    DENSE_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    generation: int
    step: int
    part: int
    keys: Keys
    gradients: bytes
    shows: bytes
    clicks: bytes
    lr_scale: float
    dense: bytes
    more: int
    def __init__(self, generation: _Optional[int] = ..., step: _Optional[int] = ..., part: _Optional[int] = ..., keys: _Optional[_Union[Keys, _Mapping]] = ..., gradients: _Optional[bytes] = ..., shows: _Optional[bytes] = ..., clicks: _Optional[bytes] = ..., lr_scale: _Optional[float] = ..., dense: _Optional[bytes] = ..., more: _Optional[int] = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("keys", "training")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    keys: Keys
    training: bool
    def __init__(self, keys: _Optional[_Union[Keys, _Mapping]] = ..., training: _Optional[bool] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("push", "pull", "worker", "earlier")
    PUSH_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    push: Push
    pull: Pull
    worker: int
    earlier: _containers.RepeatedCompositeFieldContainer[Push]
    def __init__(self, push: _Optional[_Union[Push, _Mapping]] = ..., pull: _Optional[_Union[Pull, _Mapping]] = ..., worker: _Optional[int] = ..., earlier: _Optional[_Iterable[_Union[Push, _Mapping]]] = ...) -> None: ...

class ExchangeReply(_message.Message):
    __slots__ = ("rows", "dense", "version", "missing", "sweep", "barrier_s", "push_s", "pull_s")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DENSE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    BARRIER_S_FIELD_NUMBER: _ClassVar[int]
    PUSH_S_FIELD_NUMBER: _ClassVar[int]
    PULL_S_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    dense: bytes
    version: int
    missing: int
    sweep: int
    barrier_s: float
    push_s: float
    pull_s: float
    def __init__(self, rows: _Optional[bytes] = ..., dense: _Optional[bytes] = ..., version: _Optional[int] = ..., missing: _Optional[int] = ..., sweep: _Optional[int] = ..., barrier_s: _Optional[float] = ..., push_s: _Optional[float] = ..., pull_s: _Optional[float] = ...) -> None: ...

class StartAtRequest(_message.Message):
    __slots__ = ("generation", "step")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    generation: int
    step: int
    def __init__(self, generation: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class Dense(_message.Message):
    __slots__ = ("weights",)
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    weights: bytes
    def __init__(self, weights: _Optional[bytes] = ...) -> None: ...

class Census(_message.Message):
    __slots__ = ("steps", "tables", "disk")
    class Table(_message.Message):
        __slots__ = ("keys", "admitted", "waiting", "evicted", "bytes")
        KEYS_FIELD_NUMBER: _ClassVar[int]
        ADMITTED_FIELD_NUMBER: _ClassVar[int]
        WAITING_FIELD_NUMBER: _ClassVar[int]
        EVICTED_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        keys: int
        admitted: int
        waiting: int
        evicted: int
        bytes: int
        def __init__(self, keys: _Optional[int] = ..., admitted: _Optional[int] = ..., waiting: _Optional[int] = ..., evicted: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...
    class Disk(_message.Message):
        __slots__ = ("pulled", "read_ahead", "read_late", "memory_bytes", "disk_bytes")
        PULLED_FIELD_NUMBER: _ClassVar[int]
        READ_AHEAD_FIELD_NUMBER: _ClassVar[int]
        READ_LATE_FIELD_NUMBER: _ClassVar[int]
        MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
        DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
        pulled: int
        read_ahead: int
        read_late: int
        memory_bytes: int
        disk_bytes: int
        def __init__(self, pulled: _Optional[int] = ..., read_ahead: _Optional[int] = ..., read_late: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    steps: int
    tables: _containers.RepeatedCompositeFieldContainer[Census.Table]
    disk: Census.Disk
    def __init__(self, steps: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[Census.Table, _Mapping]]] = ..., disk: _Optional[_Union[Census.Disk, _Mapping]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("table", "waiting")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    table: int
    waiting: bool
    def __init__(self, table: _Optional[int] = ..., waiting: _Optional[bool] = ...) -> None: ...

class Records(_message.Message):
    __slots__ = ("hashes", "cells", "removed")
    HASHES_FIELD_NUMBER: _ClassVar[int]
    CELLS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    hashes: bytes
    cells: bytes
    removed: bytes
    def __init__(self, hashes: _Optional[bytes] = ..., cells: _Optional[bytes] = ..., removed: _Optional[bytes] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("selection", "bits", "number", "view")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    bits: int
    number: int
    view: View
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., bits: _Optional[int] = ..., number: _Optional[int] = ..., view: _Optional[_Union[View, _Mapping]] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("cut", "since")
    CUT_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    cut: int
    since: int
    def __init__(self, cut: _Optional[int] = ..., since: _Optional[int] = ...) -> None: ...

class CutReply(_message.Message):
    __slots__ = ("census", "held", "changed")
    CENSUS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    census: Census
    held: bool
    changed: int
    def __init__(self, census: _Optional[_Union[Census, _Mapping]] = ..., held: _Optional[bool] = ..., changed: _Optional[int] = ...) -> None: ...

class InsertRequest(_message.Message):
    __slots__ = ("selection", "records", "expected")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    records: Records
    expected: int
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., records: _Optional[_Union[Records, _Mapping]] = ..., expected: _Optional[int] = ...) -> None: ...

class Sweep(_message.Message):
    __slots__ = ("generation", "steps")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    steps: int
    def __init__(self, generation: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class RankRequest(_message.Message):
    __slots__ = ("sweep", "selection", "count")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    sweep: Sweep
    selection: Selection
    count: int
    def __init__(self, sweep: _Optional[_Union[Sweep, _Mapping]] = ..., selection: _Optional[_Union[Selection, _Mapping]] = ..., count: _Optional[int] = ...) -> None: ...

class Ranks(_message.Message):
    __slots__ = ("pairs",)
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    pairs: bytes
    def __init__(self, pairs: _Optional[bytes] = ...) -> None: ...

class RemoveRequest(_message.Message):
    __slots__ = ("sweep", "selection", "hashes")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    sweep: Sweep
    selection: Selection
    hashes: bytes
    def __init__(self, sweep: _Optional[_Union[Sweep, _Mapping]] = ..., selection: _Optional[_Union[Selection, _Mapping]] = ..., hashes: _Optional[bytes] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("method", "content")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    method: str
    content: bytes
    def __init__(self, method: _Optional[str] = ..., content: _Optional[bytes] = ...) -> None: ...
