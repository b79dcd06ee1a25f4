"""The factorisation machine (Rendle 2010)."""

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Size, Sizes


def fm(x: nn.Inputs, embedding_dim: Size = 8, hidden: Sizes = ()) -> nn.Tensor:
    """It has no use for `hidden`, but takes it so that a job can switch models by name."""
    return nn.linear(x) + nn.fm(x.embed("embedding", embedding_dim))
