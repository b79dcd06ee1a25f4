"""The part of a model that a caller asks for: its scores, or what `fetch` names."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError, suggest
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.metrics.labels import by_score_name
from slotrain.trainer.network.saved import Description
from slotrain.trainer.serving.rewriting import Rewriter, slots_read
from slotrain.trainer.serving.table_reader import input_slots

#: The names of tensors and scores, or None for all scores.
Fetch: TypeAlias = tuple[str, ...] | None


def as_fetch(names: Sequence[str] | None) -> Fetch:
    if isinstance(names, str):
        return (names,)
    return None if names is None else tuple(dict.fromkeys(map(str, names)))


def fetched_graph(description: Description, fetch: Fetch) -> Graph:
    """The graph with just those logits and names. A tensor's name comes before a score's."""
    graph, layout = description.graph, description.data.layout
    if fetch is None:
        return dataclasses.replace(graph, loss=None, names={})
    scored = by_score_name(layout.labels, graph.logits)
    if not fetch:
        raise InputError("fetch names nothing; leave it out to get the scores")
    for name in fetch:
        if name not in graph.names and name not in scored:
            remedy = suggest(str(name), [*graph.names, *scored])
            raise InputError(f"fetch: the model has no tensor or score named {name}; {remedy}")
    names = {name: graph.names[name] for name in fetch if name in graph.names}
    labels = [scored[name].name for name in fetch if name not in names]
    graph = dataclasses.replace(graph, logits={own: graph.logits[own] for own in labels})
    graph = Rewriter(dataclasses.replace(graph, names=names), layout).graph
    inputs = {slot.name for slot in input_slots(description.data)}
    for name, index in graph.names.items():
        if not graph.nodes[index].per_row:
            raise InputError(f"fetch: {name} has no value for each row")
        for slot in sorted(_slots_behind(graph, [index]) - inputs):
            raise InputError(f"fetch: {name} depends on {slot}, which only training reads")
    return graph


def spec_for(spec: DataSpec, graph: Graph) -> DataSpec:
    """The data, with the inputs skipped that none of the graph's logits and names depends on."""
    inputs = {slot.name for slot in input_slots(spec)}
    idle = inputs - _slots_behind(graph, [*graph.logits.values(), *graph.names.values()])
    if idle == inputs:  # rows with no columns could not be counted
        return spec
    slots = (dataclasses.replace(s, kind="skip") if s.name in idle else s for s in spec.slots)
    return spec.model_copy(update={"slots": tuple(slots)})


def scoring_spec(description: Description, fetch: Fetch = None) -> DataSpec:
    return spec_for(description.data, fetched_graph(description, fetch))


def _slots_behind(graph: Graph, outputs: Sequence[int]) -> set[str]:
    return {name for at in graph.needed_for(outputs) for name in slots_read(graph.nodes[at].op)}
