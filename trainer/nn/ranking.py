"""Losses that rank rows against each other. They read keys, labels and weights from the inputs."""

import math

from slotrain.errors import suggest
from slotrain.trainer.nn.inputs import Inputs
from slotrain.trainer.ops.binary import Constant
from slotrain.trainer.ops.functions import log, stop_gradient
from slotrain.trainer.ops.in_batch_softmax import InBatchSoftmax
from slotrain.trainer.ops.key_counts import key_counts
from slotrain.trainer.ops.pairwise_loss import PairwiseLoss
from slotrain.trainer.ops.tensor import ModelError, Tensor, apply, row_shape

#: Subtracted from an item's scores, it leaves nothing of them after softmax.
_LEFT_OUT = 1e4


def in_batch_softmax(
    x: Inputs,
    queries: Tensor,
    items: Tensor,
    slot: str,
    *,
    labels: Tensor | None = None,
    log_q: bool | Tensor = True,
) -> Tensor:
    """The loss of picking each row's item, by its dot product with the query, from the batch's.

    `slot` identifies the item, whose duplicates are no negatives. A row's loss is multiplied by its
    weight and by `labels`, or else the first label. `log_q` lowers each item's scores by the
    logarithm of its frequency, as counted in training or as given.
    """
    name = "in_batch_softmax"
    _check_slot(x, slot, name)
    shape = row_shape(queries, name)
    if len(shape) != 1 or not shape[0] or row_shape(items, name) != shape:
        raise ModelError(
            f"{name} needs queries and items of [rows, width], but got {queries} and {items}"
        )
    first = next((own for own in x.slots if own.kind == "label"), None)
    if labels is None and first and (first.classes or first.continuous):
        raise ModelError(f"{name} needs a first label from 0 to 1, and {first.name} is not one")
    weights = _weights(x)
    shifts = (weights == 0) * -_LEFT_OUT
    if log_q is not False:
        shifts -= log(key_counts(slot, weights)) if log_q is True else _column(log_q, name, "log_q")
    losses = apply(InBatchSoftmax(slot), [queries, items, stop_gradient(shifts)], ()) * weights
    return (losses * _labels(x, labels, name)).mean()


def pairwise_loss(x: Inputs, scores: Tensor, slot: str, *, labels: Tensor | None = None) -> Tensor:
    """The logistic loss of ranking each row above those of its group that have a lower label.

    `slot` identifies the group, and `labels` are by default the first label's. A row's loss is the
    weighted mean over those rows, times its own weight.
    """
    name, weights = "pairwise_loss", _weights(x)
    _check_slot(x, slot, name)
    inputs = [_column(scores, name, "scores"), _labels(x, labels, name), weights]
    return (apply(PairwiseLoss(slot), inputs, ()) * weights).mean()


def _check_slot(x: Inputs, slot: str, loss: str) -> None:
    keyed = [own.name for own in x.slots if own.holds_keys]
    if str(slot) in keyed:
        return
    kinds = [own.kind for own in x.slots if own.name == str(slot)]
    remedy = f"its kind is {kinds[0]}" if kinds else suggest(str(slot), keyed)
    raise ModelError(f"{loss} needs the name of a sparse slot, and {slot} is not one; {remedy}")


def _column(values: Tensor, loss: str, argument: str) -> Tensor:
    if math.prod(row_shape(values, loss)) != 1:
        raise ModelError(f"{loss} needs one number a row as {argument}, but got the shape {values}")
    return values.reshape(-1)


def _labels(x: Inputs, given: Tensor | None, loss: str) -> Tensor:
    if given is None and not x.labels:
        raise ModelError(f"{loss} needs labels, and no slot is of the kind label")
    return _column(x[next(iter(x.labels))] if given is None else given, loss, "labels")


def _weights(x: Inputs) -> Tensor:
    weights = x.row_weights
    return apply(Constant(1.0), [], ()) if weights is None else weights.reshape(-1)
