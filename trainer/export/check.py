"""Scores made-up rows from an export's files, and holds the result to the trainer's."""

import functools
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow.parquet as pq

from slotrain._native import F32, F64, U64
from slotrain.dataset.batch import Batch, Ragged, offsets_of
from slotrain.dataset.formats.scaling import Scaling
from slotrain.dataset.slots import Slot
from slotrain.errors import SlotrainError
from slotrain.trainer.serving.fetching import Fetch
from slotrain.trainer.serving.loaded import LoadedModel

#: Relative, for a predicted number above 1.
TOLERANCE = 1e-5
_ROWS = 256
_KEYS_MAX = 3


def check_export(
    model: LoadedModel, folder: Path, manifest: Mapping[str, Any], fetch: Fetch
) -> float:
    """Returns the largest difference."""
    tables = {name: _first_rows(folder, entry) for name, entry in manifest["tables"].items()}
    batch = _made_up_rows(model, tables)
    inputs = {
        entry["name"]: _input(entry, manifest["slots"], tables, batch).astype(np.float32)
        for entry in manifest["inputs"]
    }
    network = str(folder / manifest["network"])
    session = onnxruntime.InferenceSession(network, providers=["CPUExecutionProvider"])
    results, names = model.results(batch, fetch), [entry["name"] for entry in manifest["outputs"]]
    exported, expected = (
        np.hstack([values.reshape(_ROWS, -1) for values in own])
        for own in (session.run(names, inputs), map(results.__getitem__, names))
    )
    # A model may have no answer for a made-up row, such as the log of a negative number.
    known = np.isfinite(expected)
    if not known.any():
        raise SlotrainError("the export cannot be checked: none of the model's scores is finite")
    # Undoing a label's transform magnifies the rounding of its logit, and rounds again.
    scaled = [_scaled(model, manifest["outputs"], scores)[known] for scores in (exported, expected)]
    differences = _differences(exported[known], expected[known]), _differences(*scaled)
    difference = float(np.minimum(*differences).max())
    if not difference <= TOLERANCE:
        raise SlotrainError(
            f"the export's scores differ from the trainer's by {difference:.1e}, which is over"
            f" {TOLERANCE:.0e}, so it was not kept"
        )
    return difference


def _differences(actual: F64, expected: F64) -> Any:
    return np.abs(actual - expected) / np.maximum(np.abs(expected), 1)


def _scaled(model: LoadedModel, outputs: Iterable[Mapping[str, Any]], scores: F64) -> F64:
    slots, plain = model.saved.description.data.layout.by_name, Slot("tensor", "dense")
    labels = [
        slots.get(entry["label"], plain)
        for entry in outputs
        for _ in range(math.prod(entry["shape"][1:]))
    ]
    scaled: Any = scores.astype(np.float64)
    Scaling(labels).apply(scaled)
    # log1p makes 0 of all negative scores, whose differences would then go unseen.
    return np.where(scaled == 0, scores, scaled)


def _first_rows(folder: Path, table: Mapping[str, Any]) -> tuple[U64, F32]:
    """Keys lie in the order of their hashes, so the first ones are a fair sample."""
    with pq.ParquetFile(folder / table["file"]) as file:
        for part in file.iter_batches(_ROWS):
            weights = part["weights"].flatten().to_numpy().reshape(-1, table["width"])
            return part["key"].to_numpy(), weights
    return np.empty(0, np.uint64), np.empty((0, table["width"]), np.float32)


def _made_up_rows(model: LoadedModel, tables: Mapping[str, tuple[U64, F32]]) -> Batch:
    description, random = model.saved.description, np.random.default_rng(0)
    layout = model.network.layout
    lengths = random.integers(0, _KEYS_MAX + 1, (_ROWS, len(layout.sparse)))
    offsets = offsets_of(lengths.ravel())
    keys = random.integers(0, 2**64, offsets[-1], np.uint64)
    samples: dict[str, list[U64]] = {}
    for table in description.graph.tables:
        is_read = table.key_space in layout.key_spaces and table.name in tables
        if is_read and len(sample := tables[table.name][0]):
            samples.setdefault(table.key_space, []).append(sample)
    starts = offsets[:-1].reshape(lengths.shape)
    for space, own in samples.items():
        # Of a key past the end of some table's sample, the check could not know that row.
        if len(known := functools.reduce(np.intersect1d, own, own[0])):
            slots, positions = layout.key_spaces[space], np.arange(_KEYS_MAX)
            places = (starts[:, slots, None] + positions)[positions < lengths[:, slots, None]]
            places = places[random.random(len(places)) < 0.9]
            keys[places] = random.choice(known, len(places))
    dense = random.random((_ROWS, layout.dense_width), np.float32)
    is_weighted = np.tile([slot.name in layout.weighted for slot in layout.sparse], _ROWS)
    weights = np.where(is_weighted.repeat(lengths.ravel()), random.uniform(-1, 2, len(keys)), 1)
    key_weights = weights.astype(np.float32) if layout.weighted else None
    labels = np.empty((_ROWS, 0), np.float32)
    return Batch(layout, keys, offsets, dense, labels, key_weights=key_weights)


def _input(
    entry: Mapping[str, Any],
    slots: Mapping[str, Any],
    tables: Mapping[str, tuple[U64, F32]],
    batch: Batch,
) -> Any:
    result = np.zeros((batch.rows, *entry["shape"][1:]))
    if entry["kind"] == "dense":
        parts = [batch[name].reshape(batch.rows, -1) for name in entry["slots"]]
        return np.hstack(parts).reshape(result.shape) if parts else result
    for number, name in enumerate(entry["slots"]):
        keys, rows, positions = _seen(batch[name], slots[name])
        if entry["kind"] == "mask":
            result[rows, positions] = 1
            continue
        known, weights = tables[entry["tables"][number]]
        vectors = (keys[:, None] == known) @ weights
        if slots[name].get("weights"):
            vectors = vectors * _seen(batch.key_weights_of(name), slots[name])[0][:, None]
        if entry["kind"] == "sequence":
            result[rows, positions] = vectors
        else:
            shares = np.bincount(rows)[rows, None] if slots[name]["pool"] == "mean" else 1
            np.add.at(result[:, number], rows, vectors / shares)
    return result


def _seen(column: Ragged, slot: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The keys or weights that `max_len` leaves, with each one's row and its position there."""
    lengths, limit = np.diff(column.offsets), min(slot["max_len"] or _KEYS_MAX, _KEYS_MAX)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    skipped = np.maximum(lengths - limit, 0) * (slot["keep"] == "last")
    positions = np.arange(len(rows)) - (column.offsets[:-1] + skipped)[rows]
    kept = (positions >= 0) & (positions < limit)
    return column.values[kept], rows[kept], positions[kept]
