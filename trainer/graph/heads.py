"""From what a model function returns to the graph's logits and loss."""

from collections.abc import Mapping
from dataclasses import dataclass

from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.inputs import Inputs
from slotrain.trainer.graph.ops.logistic_loss import logistic_loss
from slotrain.trainer.graph.tensor import ModelError, Tensor, index_of


@dataclass(frozen=True)
class Output:
    """What a model function returns when it chooses its own loss."""

    #: Any scalar.
    loss: Tensor
    #: The logits that metrics and predictions use: one tensor, or one for each label by name.
    logits: Tensor | Mapping[str, Tensor] | None = None


def attach_heads(graph: Graph, inputs: Inputs, result: object) -> None:
    labels = [slot for slot in inputs.slots if slot.kind == "label"]
    if not isinstance(result, Tensor) or len(labels) != 1:
        raise ModelError("a model returns one logit for the one label")
    graph.logits[labels[0].name] = index_of(result)
    graph.loss = index_of(logistic_loss(result, inputs[labels[0].name], inputs.row_weights))
