"""The Entire Space Multi-task Model (Ma et al. 2018): P(buy) = P(click) * P(buy given a click)."""

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Rate, Size, Sizes
from slotrain.trainer.nn.heads import GivenFirst
from slotrain.trainer.ops.tensor import ModelError


def esmm(
    x: nn.Inputs,
    embedding_dim: Size = 8,
    hidden: Sizes = (200, 80),
    batch_norm: bool = False,
    dropout: Rate = 0.0,
) -> dict[str, nn.Tensor | GivenFirst]:
    binary = [s.name for s in x.slots if s.name in x.labels and not (s.classes or s.continuous)]
    if len(binary) < 2 or binary[0] != next(iter(x.labels)):
        raise ModelError("it needs two labels of 0 or 1: first the click, and then the conversion")
    features = nn.concat(x.embed_flat("embedding", embedding_dim), x.dense)
    logits: dict[str, nn.Tensor | GivenFirst] = {}
    for label, outputs in x.labels.items():
        own = nn.fc(nn.mlp(features, hidden, batch_norm=batch_norm, dropout=dropout), outputs)
        logits[label] = GivenFirst(own) if label in binary[1:] else own
    return logits
