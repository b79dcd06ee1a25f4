"""The calls that load a job's kernels, as `compiling_ahead` takes them."""

import contextlib
import dataclasses
from collections.abc import Iterable
from functools import partial

from slotrain._compiling import WarmUp
from slotrain.dataset import chunks
from slotrain.dataset.chunks import Chunk
from slotrain.dataset.features.kernels import warm_up_features
from slotrain.dataset.features.plan import file_spec
from slotrain.dataset.formats import format_class, format_names
from slotrain.dataset.formats.base import Format
from slotrain.dataset.formats.convert import key_of_text
from slotrain.dataset.readers.reader import warm_up_gather
from slotrain.dataset.slots import Layout, Slot
from slotrain.dataset.spec import DataSpec
from slotrain.dataset.transforms import unfitted_as_numbers
from slotrain.pserver.config import StoreConfig, TableConfig, TableSettings
from slotrain.pserver.embedded import EmbeddedParameters
from slotrain.pserver.table.disk import disk_kernels
from slotrain.pserver.warming import warm_up, warm_up_saved
from slotrain.trainer.cpu.bf16 import has_bf16
from slotrain.trainer.cpu.entry import compiled_entry
from slotrain.trainer.cpu.key_set import KeySet
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.kernel import KERNELS
from slotrain.trainer.graph.plan import Plan, parameter_offsets
from slotrain.trainer.models.lr import lr
from slotrain.trainer.network.optimizer import Optimizer, Schedule
from slotrain.trainer.nn.trace import trace
from slotrain.trainer.ops.shuffle_batch import shuffle_batch
from slotrain.trainer.worker.process import WorkerProcess
from slotrain.trainer.worker.replica import Merging, Recipe


def for_data(spec: DataSpec) -> list[WarmUp]:
    """What a job is known to need before its transforms are fitted."""
    return [
        partial(_warm_up_values, spec),
        partial(warm_up, StoreConfig(tables=())),
        partial(chunks.warm_up, spec),
    ]


def for_training(spec: DataSpec, recipe: Recipe, config: StoreConfig, remote: bool) -> list[WarmUp]:
    """All that a job needs, also to resume, and to score with its model."""
    graph, bf16 = recipe.graph, recipe.precision == "bf16" and has_bf16()
    training = Plan(graph, spec.layout, graph.logits.values(), True, bf16)
    scoring = Plan(graph, spec.layout, graph.logits.values(), False)
    return [
        partial(_warm_up_values, spec),
        partial(warm_up, config, remote),
        partial(chunks.warm_up, spec),
        *_for_ops(kernel.name for kernel, _ in (*training.calls, *scoring.calls)),
        warm_up_saved,
        warm_up_gather,
        partial(warm_up_workers, recipe, config, remote),
    ]


def for_scoring(spec: DataSpec, graph: Graph) -> list[WarmUp]:
    plan = Plan(graph, spec.layout, graph.logits.values(), False)
    return [
        partial(_warm_up_values, spec),
        partial(chunks.warm_up, spec),
        *_for_ops(kernel.name for kernel, _ in plan.calls),
        warm_up_saved,
        warm_up_gather,
    ]


def for_everything() -> list[WarmUp]:
    """All formats and ops, and a small job in each mode, whose table evicts."""
    slots = Slot("click", "label"), Slot("user", "sparse")
    specs = [DataSpec(format=name, slots=slots) for name in format_names()]
    hour = Slot("hour", "sparse", transform="hour_of_day", time_format="%H")
    graph = trace(lr, specs[0].layout)
    evicting = TableSettings(max_keys=1, precision="fp16")
    tables = tuple(TableConfig(name=t.name, width=t.width, settings=evicting) for t in graph.tables)
    config = StoreConfig(tables=tables, workers=2, dense_size=parameter_offsets(graph, True)[1])
    recipe = Recipe(graph, slots, 0, Optimizer(), Schedule())
    merging = dataclasses.replace(recipe, merging=Merging(1, 1.0))
    return [
        *for_training(specs[0], recipe, config, remote=True),
        *(partial(chunks.warm_up, spec) for spec in specs),
        partial(chunks.warm_up, DataSpec(format="csv", slots=(*slots, hour), short_lines=True)),
        warm_up_features,
        disk_kernels,
        *_for_ops(KERNELS),
        partial(warm_up_workers, merging, config.model_copy(update={"mode": "async"})),
        partial(shuffle_batch, [[0]]),
    ]


def _for_ops(names: Iterable[str]) -> list[WarmUp]:
    return [partial(_load_op, name) for name in dict.fromkeys(names)]


def _load_op(name: str) -> None:
    compiled_entry(KERNELS[name])


def _warm_up_values(spec: DataSpec) -> None:
    """The half of reading that all formats share, which another core can take."""
    parsed = file_spec(unfitted_as_numbers(spec))
    Format.warm_up(format_class(spec.format)(parsed, Chunk("", 0, 0), "train"))
    key_of_text("")  # for `eval --by`


def warm_up_workers(recipe: Recipe, config: StoreConfig, remote: bool = False) -> None:
    """Two of them, since one alone has nobody to share a step with."""
    if remote or config.disk:
        KeySet(recipe.graph, Layout(recipe.slots))
    config = config.model_copy(update={"disk": None})  # It may be on other machines.
    precision = recipe.precision if has_bf16() else "fp32"
    on_cpu = dataclasses.replace(recipe, gpus={}, precision=precision)
    with contextlib.closing(WorkerProcess()) as process:
        process.join(on_cpu, range(min(config.workers, 2)), partial(EmbeddedParameters, config))
