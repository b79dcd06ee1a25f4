"""What happens to records after a cut: a journal of their keys, and copies of what they were.

A record has changed since the cut exactly if its last step is no earlier than `store.cut_steps`.
"""

from typing import Any

from slotrain._native import copy_bytes, inline
from slotrain._native.memory import int64s, sleep_us, uint32s
from slotrain.pserver.kernels.layout import (
    CHANGES_BYTES,
    COPY_HEAD_BYTES,
    NOTE_BYTES,
    SHARDS,
    TABLE_BYTES,
    WAITING_BYTES,
    changes_at,
    note_at,
    record_at,
    store_at,
    table_at,
)

#: What a key was at the cut.
ROW, WAITING, ABSENT = range(3)
#: A push waits this long at most for the writer, which may be stuck or gone.
#: With a disk it waits longer, as copies of all rows would not fit in memory.
_NAP_US, _NAPS_MAX, _DISK_NAPS_MAX = 500, 300, 10_000


@inline
def changes_of(store: int, hashed: int) -> Any:
    return changes_at(store_at(store).changes + ((hashed >> 56) & (SHARDS - 1)) * CHANGES_BYTES)


@inline
def note(store: int, table: int, hashed: int, was: int) -> None:
    """The caller holds the lane's lock. A count beyond the room tells that the journal is short."""
    changes = changes_of(store, hashed)
    if changes.noted < changes.notes_max:
        entry = note_at(changes.notes + changes.noted * NOTE_BYTES)
        entry.hash, entry.table, entry.was = hashed, table, was
    changes.noted += 1


@inline
def before_change(store: int, table: int, hashed: int, record: int, waits: int) -> None:
    if record_at(record).last_step >= store_at(store).cut_steps:
        return
    was = WAITING if waits else ROW
    note(store, table, hashed, was)
    changes = changes_of(store, hashed)
    if changes.copies:
        size = table_at(store_at(store).tables + table * TABLE_BYTES).row_bytes
        size = WAITING_BYTES if waits else size
        copy = changes.copies + changes.copied
        changes.copied += COPY_HEAD_BYTES + size
        if changes.copied <= changes.copies_max:
            int64s(copy)[0], int64s(copy)[1] = int64s(changes.latest)[table], hashed
            int64s(changes.latest)[table] = copy
            copy_bytes(copy + COPY_HEAD_BYTES, record, size)
            uint32s(copy + COPY_HEAD_BYTES)[0] = was


@inline
def wait_for_writer(store: int) -> None:
    """Hold a push back while the copies take too much memory. The writer frees them by shards."""
    for _ in range(_DISK_NAPS_MAX if store_at(store).disk else _NAPS_MAX):
        allowed, copied = store_at(store).copies_allowed, 0
        for shard in range(SHARDS if allowed else 0):
            copied += changes_of(store, shard << 56).copied
        if copied <= allowed:
            return
        sleep_us(_NAP_US)
