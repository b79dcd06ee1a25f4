"""From what a model function returns to the graph's logits and loss."""

import functools
import itertools
import logging
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from slotrain.dataset.slots import Slot
from slotrain.errors import suggest
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.nn.inputs import Inputs
from slotrain.trainer.ops.columns import ReadSlots, Reshape, StopGradient
from slotrain.trainer.ops.functions import concat, exp, where
from slotrain.trainer.ops.functions import log as logarithm
from slotrain.trainer.ops.key_groups import ComparesRows
from slotrain.trainer.ops.logistic_loss import LogisticLoss, logistic_loss
from slotrain.trainer.ops.lookup import Lookup
from slotrain.trainer.ops.parameter import ReadParameter
from slotrain.trainer.ops.softmax import CrossEntropy, Softmax, softmax_cross_entropy
from slotrain.trainer.ops.take import Take
from slotrain.trainer.ops.tensor import ModelError, Tensor, index_of, node_of, row_shape
from slotrain.trainer.ops.unary import Unary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    """What a model function returns when it chooses its own loss."""

    #: Any scalar.
    loss: Tensor
    #: The logits that metrics and predictions use: one tensor, or one for each label by name.
    logits: Tensor | Mapping[str, Tensor] | None = None


@dataclass(frozen=True)
class GivenFirst:
    """In place of a label's logits: those of its chance given that the first label is 1."""

    logits: Tensor


def squared_error(predicted: Tensor, actual: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean over the rows of each row's mean squared difference times its weight."""
    sizes = [math.prod(row_shape(tensor, "squared_error")) for tensor in (predicted, actual)]
    if sizes[0] != sizes[1]:
        raise ModelError(f"squared_error cannot compare the shapes {predicted} and {actual}")
    squares = (predicted.flatten() - actual.flatten()) ** 2
    return (squares if weights is None else squares * weights.reshape(-1, 1)).mean()


def attach_heads(graph: Graph, x: Inputs, result: object, negatives_kept: float = 1.0) -> None:
    """A model returns logits, from which each label's loss follows, a scalar loss, or both."""
    loss = None
    if isinstance(result, Tensor) and result.shape[:1] != (-1,):
        result = Output(result)
    if isinstance(result, Output):
        loss, result = result.loss, result.logits
    rates: dict[str, Tensor] = {}
    if isinstance(result, Mapping):
        result, rates = _through_first(x, result, negatives_kept)
    logits = {} if loss is not None and result is None else _by_label(x, result)
    if loss is None:
        labels = [slot for slot in x.slots if slot.name in logits]
        losses = [_loss(x, label, logits[label.name], negatives_kept) for label in labels]
        loss = functools.reduce(operator.add, losses)
    elif negatives_kept < 1 and (others := [n for n in list(x.labels)[1:] if n in logits]):
        log.warning(
            "negatives are thinned, and the model has a loss of its own. The scores of %s are"
            " calibrated only if it weighs their rows by %g where %s is 0",
            ", ".join(others),
            1 / negatives_kept,
            next(iter(x.labels)),
        )
    graph.logits = {name: index_of(logits[name]) for name in x.labels if name in logits}
    graph.logits |= {name: index_of(rate) for name, rate in rates.items()}
    for index in graph.needed_for(graph.logits.values()):
        if isinstance(op := graph.nodes[index].op, ReadSlots) and op.kind != "dense":
            raise ModelError(
                f"the logits depend on {op}, a {op.kind} that prediction will not have"
            )
    graph.loss = index_of(loss)
    _refuse_probabilities(graph, x)
    _refuse_compared_rows(graph)
    if node_of(loss).per_row or math.prod(loss.shape) != 1:
        raise ModelError(f"the loss must be one number, but has the shape {loss}; take its mean()")
    if not _learns(graph, graph.loss):
        raise ModelError("the loss's gradient reaches no parameter or embedding: nothing can learn")


def _through_first(
    x: Inputs, result: Mapping[str, Any], negatives_kept: float
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each label's logits over all rows, and by the name of their scores those given the first."""
    logits, rates = dict(result), {}
    for name, given in result.items():
        if isinstance(given, GivenFirst):
            first = next(iter(x.labels))
            if (score := f"{name}_given_{first}") in x.labels:
                raise ModelError(f"the label {score} has the name of one of the model's scores")
            rates[score] = given.logits
            # The first label's logit is learnt on thinned rows, and the others' on whole traffic.
            a, b = -math.log(negatives_kept) - result[first], -given.logits
            # The odds against both are the sum of these three exponentials.
            terms = concat(a, b, a + b)
            peak = terms.max(axis=1, keepdims=True)
            logits[name] = -peak - logarithm(exp(terms - peak).sum(axis=1, keepdims=True))
    return logits, rates


def _refuse_probabilities(graph: Graph, x: Inputs) -> None:
    """Squashed twice, they would still train, but every score would be wrong."""
    taken = [n.inputs[0] for n in graph.nodes if isinstance(n.op, LogisticLoss | CrossEntropy)]
    taken += [graph.logits[s.name] for s in x.slots if s.name in graph.logits and not s.continuous]
    for index in taken:
        node = graph.nodes[index]
        while isinstance(node.op, Reshape | Take):
            node = graph.nodes[node.inputs[0]]
        if isinstance(node.op, Softmax) or node.op == Unary("sigmoid"):
            raise ModelError(
                "losses and scores take logits, not probabilities; drop the last sigmoid or softmax"
            )


def _refuse_compared_rows(graph: Graph) -> None:
    """A request's rows are no training step, and it need not have the slot that groups them."""
    served = {"the logits depend": list(graph.logits.values())}
    served |= {f"{name} depends": [i] for name, i in graph.names.items() if graph.nodes[i].per_row}
    for subject, outputs in served.items():
        for index in graph.needed_for(outputs):
            if isinstance(op := graph.nodes[index].op, ComparesRows):
                raise ModelError(f"{subject} on {op}, which only the loss may do")


def _by_label(x: Inputs, result: object) -> dict[str, Tensor]:
    if not isinstance(result, Tensor | Mapping) or (isinstance(result, Mapping) and not result):
        raise ModelError(
            "a model returns its logits, as a tensor or by label, a scalar loss or an Output,"
            f" but this one returned {result!r}"
        )
    if not x.labels:
        raise ModelError("the model returns logits, but no slot is of the kind label")
    if isinstance(result, Tensor):
        together = _sized(result, x.outputs, ", ".join(x.labels))
        ends = zip(x.labels.items(), itertools.accumulate(x.labels.values()), strict=True)
        return {name: together[:, end - size : end] for (name, size), end in ends}
    for name in result:
        if name not in x.labels:
            raise ModelError(f"there is no label {name}; {suggest(str(name), x.labels)}")
    return {name: _sized(logits, x.labels[name], name) for name, logits in result.items()}


def _sized(logits: Tensor, size: int, labels: str) -> Tensor:
    if math.prod(row_shape(logits, f"the label {labels}")) != size:
        raise ModelError(f"the logits for {labels} need the shape [rows, {size}], not {logits}")
    return logits.flatten()


def _loss(x: Inputs, label: Slot, logits: Tensor, negatives_kept: float) -> Tensor:
    measure: Callable[[Tensor, Tensor, Tensor | None], Tensor] = logistic_loss
    if label.classes or label.continuous:
        measure = softmax_cross_entropy if label.classes else squared_error
    actual, weights, first = x[label.name], x.row_weights, next(iter(x.labels))
    if negatives_kept < 1 and label.name != first:
        # A shift of the logit corrects only the label that chose the rows.
        stands_for = where(x[first] == 0, 1 / negatives_kept, 1)
        weights = stands_for if weights is None else weights * stands_for
    loss = measure(logits, actual, weights)
    return loss if label.loss_weight == 1 else loss * label.loss_weight


def _learns(graph: Graph, loss: int) -> bool:
    learns: list[bool] = []
    for node in graph.nodes:
        match node.op:
            case ReadParameter(name=name):
                learns.append(graph.parameters[name].trained)
            case Lookup(slots=slots):
                learns.append(bool(slots))
            case op:
                learns.append(op != StopGradient() and any(learns[at] for at in node.inputs))
    return learns[loss]
