"""Snapshots for serving only: without state, without rare keys, and with smaller rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, U64
from slotrain._storage import Folder
from slotrain.errors import InputError
from slotrain.pserver.config import FROZEN
from slotrain.pserver.snapshots import dtypes, files
from slotrain.pserver.snapshots.manifest import SHRUNK, Manifest, SavedTable, Shard, Shrunk
from slotrain.pserver.table.records import SHOWS, WEIGHTS, HashRange, Records, keys_of

#: Fewer keys may well be equally frequent without being one-offs.
_SAMPLE_MIN = 100


class Written(NamedTuple):
    shard: Shard
    #: By table, how many of the source's keys a shrunk shard keeps.
    keys: Sequence[int] = ()


def shrink(source: files.Snapshot, folder: Folder, shrunk: Shrunk) -> Manifest:
    """Write a full snapshot of a saved one, or of a chain, a few shards at a time."""
    tables, has_state = source.manifest.tables, source.has_state()
    if shrunk.min_shows and not has_state:
        raise InputError(
            f"--min-shows needs the keys' counts, but {source.folder} has no state-* files"
        )

    def read(table: int, waiting: bool, hash_range: HashRange) -> tuple[Records, U64]:
        if has_state:
            records = source.records(table, waiting, hash_range)
        else:
            hashes, rows = source.rows(tables[table], hash_range)
            weights = dtypes.decode(rows, tables[table].row_dtype)
            cells = np.pad(weights, ((0, 0), (WEIGHTS, 0)), constant_values=np.nan)
            records = Records(hashes, cells.view(np.uint32)).where(slice(0 if waiting else None))
        return records, np.empty(0, np.uint64)

    with files.replacing(folder) as kept:
        written = files.over_shards(
            lambda hash_range: write_shard(folder, tables, hash_range, read, shrunk), source.bits
        )
        full = {"parent": None, "shards": [one.shard for one in written]}
        manifest = shrunk_manifest(source.manifest.model_copy(update=full), shrunk, written)
        manifest.write(folder)
        kept.update(manifest.file_names())
    return manifest


def shrunk_manifest(whole: Manifest, shrunk: Shrunk, counted: Sequence[Written] | None) -> Manifest:
    """Unless shards have `counted` them, all keys were kept."""
    tables = [_shrunk_table(table, shrunk) for table in whole.tables]
    if counted:
        counts = zip(tables, *(one.keys for one in counted), strict=True)
        tables = [table.model_copy(update={"keys": sum(keys)}) for table, *keys in counts]
    return whole.model_copy(update={"shrunk": shrunk, "tables": tables})


def _shrunk_table(table: SavedTable, shrunk: Shrunk) -> SavedTable:
    # A table that was trained in fp16 would gain nothing from more bits.
    asked = table.row_dtype if shrunk.dtype == "fp32" else shrunk.dtype
    dtype = dtypes.dtype_for(asked, table.width)
    return table.model_copy(
        update={"optimizer": SHRUNK, "state_floats": 0, "waiting": 0, "dtype": dtype}
    )


def write_shard(
    folder: Folder,
    tables: Sequence[SavedTable],
    hash_range: HashRange,
    source: files.Source,
    shrunk: Shrunk,
    is_delta: bool = False,
    compared: files.Snapshot | None = None,
) -> Written:
    """A delta's source gives only changes, or else all records, which are `compared`."""
    tensors: dict[str, NDArray[Any]] = {}
    owners: dict[bytes, int] = {}
    counts, shares = [], []
    for number, whole in enumerate(tables):
        table = _shrunk_table(whole, shrunk)
        (hashes, cells), removed = source(number, False, hash_range)
        floats = cells.view(np.float32)
        weights, shows = floats[:, WEIGHTS : WEIGHTS + table.width], floats[:, SHOWS]
        # A frozen table counts no shows.
        is_rare = shows < np.float64(0 if whole.optimizer == FROZEN else shrunk.min_shows)
        if not is_delta and not hash_range.number:
            waiting = source(number, True, hash_range)[0].cells.view(np.float32)[:, SHOWS]
            shares.append(new_share(np.where(is_rare[:, None], 0, weights), shows, waiting))
        own = Records(hashes[~is_rare], _encoded(table, hashes[~is_rare], weights[~is_rare]))
        counts.append(len(own.hashes))
        if compared:
            own, removed = files.changes(compared.rows(table, hash_range), own)
        # A slot's tables have the same keys, which outweigh a narrow row.
        if (owner := owners.setdefault(own.hashes.tobytes(), number)) == number:
            tensors[f"{number}.keys"] = keys_of(own.hashes)
        else:
            tensors[f"{number}.keys_as"] = np.array([owner], np.uint32)
        tensors[f"{number}.weights"] = own.cells.view(dtypes.ELEMENTS[table.row_dtype])
        if is_delta:
            tensors[f"{number}.removed"] = keys_of(removed)
    if not is_delta and not hash_range.number:
        tensors["new_shares"] = np.array(shares, np.float32)
    file = files.write_file(folder, "weights", hash_range.number, tensors)
    return Written(Shard(weights=file), counts)


def _encoded(table: SavedTable, hashes: U64, weights: F32) -> NDArray[Any]:
    rows = dtypes.encode(weights, table.row_dtype)
    if (
        table.dtype != "fp32"
        and not (fit := np.isfinite(dtypes.decode(rows, table.row_dtype))).all()
    ):
        row = fit.all(axis=1).argmin()
        raise InputError(
            f"table {table.name}: key {keys_of(hashes)[row]} has a weight of size"
            f" {np.abs(weights[row]).max():g}, which does not fit {table.dtype};"
            " shrink with the dtype fp32"
        )
    return rows


def new_share(weights: F32, shows: F32, waiting_shows: F32) -> float:
    """The share of keys in new data that are likely to read as zeros, from a sample of a table.

    By Good and Turing, a new key is as likely as one that training met only once.
    """
    # A known key's row may be zeros too, as under FTRL.
    missed = ~weights.any(axis=1)
    if len(shows) >= _SAMPLE_MIN:
        # Once in each epoch, of which the last may be unfinished.
        missed |= shows <= shows.min() + 1
    waiting = waiting_shows.sum()
    return float((shows[missed].sum() + waiting) / (shows.sum() + waiting or 1))
