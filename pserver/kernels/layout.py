"""How tables lie in memory, as structures that Python and the kernels share.

A key is known by its hash, `mix64(key)`, which no other key has:

    hash    | shard: 8 | tag: 26 | rest: 30 |
    slot    | tag: 26 | waits: 1 | the record's offset in the arena, in fours of bytes: 37 |
    record  | low 32 bits of the hash | last step | shows | clicks | weights | optimizer state |

Each shard of each table has an index of slots. The record of a key that waits for admission ends
after its shows. Records never move, so growth copies one shard's index and nothing else. Shards
with the same low four bits form a lane, whose lock guards them in every table.

With a disk, records do move, and the slot's last 37 bits are one of these:

    in memory  | 0 | used since it was last listed: 1 | offset in the arena: 35 |
    on disk    | 1 | position in the file, in eights of bytes: 36 |
"""

import numpy as np

from slotrain._native.memory import struct_at

SHARDS = 256
LANES = 16
WAITS = 1 << 37
ARENA_BYTES_MAX = 4 * WAITS
COLD, USED, DISK_UNIT = 1 << 36, 1 << 35, 8
#: Faults of tables with a disk, beside the system's error numbers.
DAMAGED, SPENT = -1, -2
#: What tables that have failed seem to take.
FAILED_BYTES = 1 << 60
WAITING_BYTES = 12
#: Where a record's weights start.
WEIGHTS = 16
#: A record keeps its last step in 32 bits.
STEPS_MAX = 2**32 - 1


def _struct(**fields: str) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


RECORD = _struct(check="u4", last_step="u4", shows="f4", clicks="f4")

STORE = _struct(
    taken="i8",  # bytes of the arena; first, for the atomic add
    gap="S56",  # keeps the fields that never change out of that cache line
    arena="i8",
    arena_bytes="i8",
    offset_mask="i8",  # the bits of a slot that are the offset
    disk="i8",  # or 0
    tables="i8",
    table_count="i8",
    lanes="i8",
    tallies="i8",
    indexes="i8",
    dense="i8",
    dense_size="i8",
    changes="i8",  # for each shard
    cut_steps="i8",  # those that the tables had had at the latest cut
    copies_allowed="i8",  # bytes, or 0 while no cut is held
)

DISK = _struct(
    mutex="S64",  # first, so that its address is its mutex's; it guards the next three
    free_blocks="i8",  # a stack of their numbers
    free_count="i8",
    resident_count="i8",  # so many at its top still have their pages
    owners="i8",  # by block, the `space` of the lane that took it
    block_count="i8",
    block_bytes="i8",
    block_slots_max="i8",  # a larger index has pages of its own
    file="i8",
    segment_bits="i8",
    live="i8",  # by segment of the file, the bytes that slots point at
    readers="i8",
    fault="i8",
    # The addresses of these kernels' code.
    read="i8",
    fetch="i8",
)

#: What one thread at a time needs to read from a disk.
READER = _struct(mutex="S64", context="i8", buffer="i8")

#: A record on its way to or from the disk. `index` and `target` are addresses.
ITEM = _struct(
    slot="i8", index="i8", target="i8", size="i4", check="u4", last_step="u4", worth="f4"
)

#: One shard's changes since the latest cut.
CHANGES = _struct(
    notes="i8",
    noted="i8",
    notes_max="i8",
    copies="i8",  # 0 unless the cut is held
    copied="i8",  # bytes
    copies_max="i8",
    latest="i8",  # by table, the address of its latest copy
    gap="S8",
)

NOTE = _struct(hash="i8", table="i4", was="i4")
#: A copy: | the table's copy before it | hash | the record, with what it was for its check |
COPY_HEAD_BYTES = 16

TABLE = _struct(
    width="i8",
    row_bytes="i8",
    optimizer="i8",
    frozen="i8",
    salt="i8",
    sweep_every_steps="i8",
    decay="f8",
    click_weight="f4",
    admit_after="f4",
    init_range="f4",
    lr="f4",
    l2="f4",
    # The optimizer's own settings, in the order of its `defaults`.
    own0="f4",
    own1="f4",
    own2="f4",
    # Whether rows are in 16 bits, and then their floats of state in 16 bits and in 32 (0 or 1).
    is_half="i8",
    half_state="i8",
    row_state="i8",
)

LANE = _struct(
    mutex="S64",  # first, so that a lane's address is its mutex's
    cursor="i8",  # the free bytes of the block that records are being cut from
    limit="i8",
    spares="i8",  # a list of outgrown indexes, which become records
    round="i8",  # the last sync step applied
    stamp="i8",  # changes when a row is removed, so that remembered addresses are dropped
    # With a disk: its name as the owner of new blocks, keys pulled, and records read for steps.
    space="i8",
    pulled="i8",
    read_ahead="i8",
    read_late="i8",
    gap="S56",
)

#: One table's share of one lane.
TALLY = _struct(
    free_rows="i8",
    free_waiting="i8",
    rows="i8",
    waiting="i8",
    admitted="i8",
    evicted="i8",
    # What an optimizer has worked out for a step.
    memo_steps="i8",
    memo0="f4",
    memo1="f4",
)

INDEX = _struct(slots="i8", size="u4", used="u4")

#: What one thread needs to make exchanges.
CHANNEL = _struct(
    table_count="i8",
    widths="i8",  # by table, the floats that travel with a key
    counted="i8",  # whether a push has shows and clicks
    dense_size="i8",
    groups="i8",
    group_of="i8",  # by shard: its lane or its server, or `groups` if it does not belong here
    plans="i8",
    plan_count="i8",
    pulls="i8",  # so far
    pushes="i8",  # the addresses of this exchange's plans
    push_count="i8",
    pull="i8",
    training="i8",
    joined="i8",  # the sync round that its pushes wait in
    first_lane="i8",
    scratch="i8",
)

#: A push's or a pull's keys, in groups.
PLAN = _struct(
    entries="i8",
    bounds="i8",  # the address of each group's first entry
    stamps="i8",  # each lane's stamp when the entries' records were found
    offsets="i8",  # per table: a key's floats start at this plus its position times the width
    keys="i8",  # copies, by which a push is known to have the keys of a pull before it
    starts="i8",
    pulled="i8",  # that pull's number
    floats="i8",  # the gradients or the rows
    shows="i8",
    clicks="i8",
    dense="i8",
    generation="i8",
    step="i8",
    part="i8",
    count="i8",  # the parts or the steps that it is the sum of
    lr_scale="f8",
    # Once its turn has come: the list of plans that are applied together, and what they share.
    first="i8",
    following="i8",
    round="i8",
    steps_before="i8",
)

#: Where an earlier plan has the same key, `record` is negative and that plan's `next` leads here.
ENTRY = _struct(hash="i8", record="i8", next="i8", position="i4", table="i4")

#: Which push is applied when.
ORDER = _struct(
    mutex="S64",  # first, so that its address is its mutex's
    changed="S64",  # a condition variable
    sync="i8",
    workers="i8",
    max_staleness="i8",
    store="i8",
    generation="i8",
    aborted="i8",
    next="i8",  # the oldest step not yet pushed
    offset="i8",  # the tables' steps less the job's, which counts from 0 if it goes on from a model
    steps="i8",  # that the tables have had, in all jobs
    version="i8",
    round="i8",  # rises when a sync step is whole, and when pushes under way are given up
    closed="i8",  # the last round that was whole
    applied="i8",
    arrived="i8",  # parts of the open round
    by_worker="i8",  # sync: the plan with its part; async: the step after its last dense change
    marks="i8",  # async: a ring, from `next` on, of steps that are under way or done
    mark_count="i8",
    flushing="i8",  # async: whether a dense change is being added on its own
)

TABLE_BYTES, LANE_BYTES, TALLY_BYTES, INDEX_BYTES, PLAN_BYTES, ENTRY_BYTES = (
    kind.itemsize for kind in (TABLE, LANE, TALLY, INDEX, PLAN, ENTRY)
)
record_at, store_at, table_at, lane_at, tally_at, index_at = map(
    struct_at, (RECORD, STORE, TABLE, LANE, TALLY, INDEX)
)
CHANGES_BYTES, NOTE_BYTES = CHANGES.itemsize, NOTE.itemsize
READER_BYTES = READER.itemsize
disk_at, reader_at = map(struct_at, (DISK, READER))
changes_at, note_at = map(struct_at, (CHANGES, NOTE))
channel_at, plan_at, entry_at, order_at = map(struct_at, (CHANNEL, PLAN, ENTRY, ORDER))
