"""The Deep Interest Network (Zhou et al. 2018): each history is pooled in view of its target."""

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Rate, Size, Sizes
from slotrain.trainer.models._histories import histories, other_features


def din(
    x: nn.Inputs,
    embedding_dim: Size = 8,
    hidden: Sizes = (200, 80),
    attention_hidden: Sizes = (32, 16),
    normalize: bool = False,
    batch_norm: bool = False,
    dropout: Rate = 0.0,
) -> nn.Tensor:
    features = other_features(x, embedding_dim)
    for _, history, candidate in histories(x, embedding_dim):
        features.append(nn.attention(history, candidate, attention_hidden, normalize))
    deep = nn.mlp(nn.concat(*features), hidden, batch_norm=batch_norm, dropout=dropout)
    return nn.fc(deep, x.outputs)
