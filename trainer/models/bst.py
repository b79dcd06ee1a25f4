"""The Behavior Sequence Transformer (Chen et al. 2019): a target attends with its history."""

import numpy as np

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Count, Rate, Size, Sizes
from slotrain.trainer.models._histories import histories, other_features


def bst(
    x: nn.Inputs,
    embedding_dim: Size = 8,
    hidden: Sizes = (256, 128),
    heads: Count = 2,
    blocks: Count = 1,
    expansion: Count = 4,
    batch_norm: bool = False,
    dropout: Rate = 0.0,
) -> nn.Tensor:
    features = other_features(x, embedding_dim)
    for name, (seen, present), target in histories(x, embedding_dim):
        _, length, width = seen.shape
        seen += nn.parameter(f"{name}.places", (length, width), ("normal", 0.01))
        for column, values in x.sequence_floats(name).items():
            seen += _embedded(f"{name}[{column}]", values, width)
        items, mask = nn.concat(target, seen, axis=1), nn.concat(present[:, :1] > -1, present)
        for _ in range(blocks):
            items = nn.layer_norm(
                items + nn.dropout(nn.self_attention(items, mask, heads), dropout)
            )
            change = nn.fc(nn.fc(items, expansion * width, "leaky_relu"), width)
            items = nn.layer_norm(items + nn.dropout(change, dropout))
        features.append((items * mask[..., None]).flatten())
    deep = nn.mlp(
        nn.concat(*features), hidden, "leaky_relu", batch_norm=batch_norm, dropout=dropout
    )
    return nn.fc(deep, x.outputs)


def _embedded(name: str, values: nn.Tensor, width: int) -> nn.Tensor:
    """Between the vectors of the two whole numbers nearest to the signed log1p.

    Multiples of one vector would all be the same after layer normalisation.
    """
    logs, steps = nn.log(1 + nn.relu(values)) - nn.log(1 + nn.relu(-values)), np.arange(-24, 25)
    return nn.relu(1 - abs(logs[..., None] - steps)) @ nn.parameter(name, (len(steps), width), 0.0)
