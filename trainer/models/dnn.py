"""Embeddings and dense slots, side by side, through a stack of layers."""

from collections.abc import Sequence

from pydantic import PositiveInt

from slotrain.trainer.nn import Inputs, Tensor, concat, fc


def dnn(
    x: Inputs, embedding_dim: PositiveInt = 8, hidden: Sequence[PositiveInt] = (512, 256, 128, 32)
) -> Tensor:
    features = concat(x.embed("embedding", embedding_dim).flatten(), x.dense)
    for units in hidden:
        features = fc(features, units, "relu")
    return fc(features, 1)
