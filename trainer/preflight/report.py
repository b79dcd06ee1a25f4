"""What `slotrain check` prints."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from slotrain._memory import size_text
from slotrain._native import F32
from slotrain.dataset.batch import Batch, Ragged
from slotrain.dataset.slots import Slot
from slotrain.dataset.survey.leaks import find_leaks
from slotrain.trainer.config.spec import Job
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.output import printing
from slotrain.trainer.output.curves import check_tensorboard
from slotrain.trainer.output.identity import differences
from slotrain.trainer.output.run_folder import IDENTITY, RunFolder
from slotrain.trainer.preflight.hold_out import hold_out_faults, outcomes_in, outcomes_of, sameness
from slotrain.trainer.preflight.memory import about_memory
from slotrain.trainer.preflight.sampling import Sample, sample

log = logging.getLogger(__name__)

_LARGE_DENSE_VALUE = 1000
_LEAKS_SHOWN = 20


def check_job(job: Job) -> list[str]:
    """The lines of the report. A fault in the job or in the sample raises InputError."""
    check_tensorboard(job)
    setup, data = Setup(job), job.data
    if setup.partitions and not setup.train_chunks:
        raise setup.partitions.none_yet()
    samples = {"train": sample(setup.spec, setup.train_chunks, data.max_bad_lines, "data.train")}
    if setup.valid_chunks is not None:
        samples["valid"] = sample(setup.spec, setup.valid_chunks, data.max_bad_lines, "data.valid")
    lines = [line for key, found in samples.items() for line in _about_files(key, found, job)]
    lines += _about_side_tables(setup, samples["train"])
    lines += [
        one.coverage([samples["train"].batch])
        for one in setup.pretrained
        if one.table not in setup.taken.tables
    ]
    # The first rows of some chunks would say little of where a time falls.
    sides = _sides(setup) if samples["train"].whole else {}
    lines += [f"{side} rows: {len(outcomes):,}" for side, outcomes in sides.items()]
    batch = samples["train"].batch
    headings = ("slot", "kind", "fill rate", "keys per row", "distinct keys", "values")
    slots = [_about_slot(slot, samples["train"]) for slot in batch.layout.slots]
    lines += printing.table(headings, slots, to_right=(2, 3, 4))
    lines += ["", *_about_labels(batch), *about_memory(setup, samples)]
    if job.train.device == "gpu":
        from slotrain.trainer.preflight.gpu import about_gpu

        lines += ["", *about_gpu(setup, batch)]
    for doubt in dict.fromkeys(_doubts(setup, samples, sides)):
        log.warning("%s", doubt)
    whole = all(found.whole for found in samples.values())
    return [*lines, "", f"The job and {'all' if whole else 'a sample'} of its data are valid."]


def _sides(setup: Setup) -> dict[str, F32]:
    """For a split by time, the outcomes of all rows on each side."""
    data = setup.job.data
    return {
        name: outcomes_in(setup.spec.only(split), setup.train_chunks)
        for name, later in (("training", False), ("held-out", True))
        if (split := data.side(later))
    }


def _about_side_tables(setup: Setup, found: Sample) -> Iterator[str]:
    for (table, rows), unmatched in zip(setup.side_tables, found.unmatched, strict=True):
        size = size_text(rows.size_bytes)
        yield (
            f"side table {table.path}: {rows.batch.rows:,} rows, {size} in memory; it has none for"
            f" {unmatched:,} of the sampled rows' {table.key}"
        )


def _doubts(setup: Setup, samples: dict[str, Sample], sides: dict[str, F32]) -> Iterator[str]:
    """What is valid, but would make a run useless."""
    data, train, is_uniform = setup.job.data, samples["train"], False
    output = RunFolder(setup.job.output)
    is_in_use = output.folder.reaches(IDENTITY) and output.holds_work()
    if is_in_use and (changes := differences(output.identity(), setup.identity())):
        yield f"`train` will refuse to go on with the run in {output.folder}: {'; '.join(changes)}"
    for key, found in samples.items():
        yield from found.notes
        for fault in sameness(found.batch.layout.labels, outcomes_of(found.batch)):
            is_uniform = True
            yield f"in {'the rows' if found.whole else 'the sample'} of data.{key}, {fault}"
    if isinstance(data.valid, float) and not (is_uniform and train.whole):
        at_random = data.hold_out == "random"
        remedy = "raise data.valid" if at_random else "set `data.hold_out: random`"
        for fault in hold_out_faults(setup.spec, setup.train_chunks, train, data.valid, at_random):
            yield f"in the {'' if at_random else 'last '}rows that are held out, {fault}; {remedy}"
    for side, outcomes in sides.items() if not is_uniform else ():
        for fault in sameness(setup.spec.layout.labels, outcomes):
            yield f"in the {side} rows, {fault}; check data.valid.from"
    for leak in find_leaks(train.batch)[:_LEAKS_SHOWN]:
        yield f"{leak}; give it `kind: skip`, unless it is known before the label is"


def _about_files(key: str, found: Sample, job: Job) -> Iterator[str]:
    rows, files = found.batch.rows, len(found.files)
    about = "at least" if job.data.pipe_command else "about"
    count = f"{rows:,} rows" if found.whole else f"{about} {found.rows:,} rows, {rows:,} sampled"
    size = size_text(sum(file.size_bytes for file in found.files))
    yield f"{key}: {files:,} file{'s' * (files != 1)}, {size}, {count}"
    if found.rejected:
        yield f"  bad lines: {len(found.rejected):,}; the first is {found.rejected[0]}"
        expected = len(found.rejected) * found.rows // rows
        if expected > job.data.max_bad_lines:
            log.warning(
                "at this rate, %s bad lines will exceed data.max_bad_lines", f"{expected:,}"
            )
    if found.missing.any():
        yield f"  missing dense values, which train as 0: {found.missing.sum():,}"


def _about_slot(slot: Slot, found: Sample) -> tuple[str, ...]:
    batch = found.batch
    column: Any = batch[slot.name]
    per_row = distinct = values = ""
    if isinstance(column, Ragged):
        lengths = np.diff(column.offsets)
        filled = int(np.count_nonzero(lengths)) / batch.rows
        per_row = f"{lengths.mean():.2f}" + f", most {lengths.max():,}" * bool(lengths.max() > 1)
        distinct = f"{len(np.unique(column.values)):,}"
    elif slot.kind == "id":
        filled, distinct = float(np.mean(column != "")), f"{len(set(column)):,}"
    else:
        missing = found.missing[batch.layout.places[slot.name] :][: slot.width]
        filled = 1 - missing.sum() / column.size if slot.kind == "dense" else 1
        values = f"{column.min():.4g} to {column.max():.4g}, mean {column.mean(dtype=float):.4g}"
        if slot.kind == "dense" and np.abs(column).max() > _LARGE_DENSE_VALUE:
            log.warning("slot %s has large values; give it log1p or standardize", slot.name)
    if not filled:
        log.warning("slot %s is never filled in the sample", slot.name)
    name = slot.name if slot.name.isprintable() else repr(slot.name)
    return name, slot.kind, f"{filled:.1%}", per_row, distinct, values


def _about_labels(batch: Batch) -> Iterator[str]:
    for slot, values in zip(batch.layout.labels, batch.labels.T, strict=True):
        if not slot.classes and not slot.continuous:
            yield f"click rate of {slot.name}: {values.mean(dtype=float):.2%}"
