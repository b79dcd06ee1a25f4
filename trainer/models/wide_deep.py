"""Wide & Deep (Cheng et al. 2016): logistic regression beside a stack of layers."""

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Rate, Size, Sizes
from slotrain.trainer.models.dnn import dnn


def wide_deep(
    x: nn.Inputs,
    embedding_dim: Size = 8,
    hidden: Sizes = (256, 128),
    batch_norm: bool = False,
    dropout: Rate = 0.0,
) -> nn.Tensor:
    return nn.linear(x) + dnn(x, embedding_dim, hidden, batch_norm, dropout)
