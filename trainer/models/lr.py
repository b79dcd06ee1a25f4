"""Logistic regression."""

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Size, Sizes


def lr(x: nn.Inputs, embedding_dim: Size = 1, hidden: Sizes = ()) -> nn.Tensor:
    """It has no use for its arguments, but takes them so that a job can switch models by name."""
    return nn.linear(x)
