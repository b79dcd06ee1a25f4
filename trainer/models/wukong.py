"""Wukong (Zhang et al. 2024): stacked factorization machines, each beside a linear compression."""

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Count, Rate, Size, Sizes
from slotrain.trainer.models._vectors import vectors_of_one_width


def wukong(
    x: nn.Inputs,
    embedding_dim: Size = 8,
    hidden: Sizes = (256, 128),
    layers: Count = 2,
    fm_vectors: Size = 8,
    linear_vectors: Size = 8,
    rank: Size = 8,
    fm_hidden: Sizes = (256,),
    batch_norm: bool = False,
    dropout: Rate = 0.0,
) -> nn.Tensor:
    def stack(inputs: nn.Tensor, sizes: Sizes) -> nn.Tensor:
        return nn.mlp(inputs, sizes, batch_norm=batch_norm, dropout=dropout)

    def compressed(name: str, count: int) -> nn.Tensor:
        """`count` weighted sums of the vectors, as columns."""
        return columns @ nn.parameter(name, (columns.shape[2], count))

    # By name, so that the weights of an earlier model still fit if the slots change places.
    slots = sorted(slot.name for slot in x.slots if slot.holds_keys)
    vectors, count = vectors_of_one_width(x, embedding_dim, slots), fm_vectors + linear_vectors
    if x.dense.shape[1]:
        vectors = nn.concat(vectors, nn.fc(x.dense, embedding_dim)[:, None], axis=1)
    for layer in range(layers):
        columns = nn.transpose(vectors)
        pairs = nn.layer_norm((vectors @ compressed(f"rank_{layer}", rank)).flatten())
        fm = nn.fc(stack(pairs, fm_hidden), fm_vectors * embedding_dim)
        linear = nn.transpose(compressed(f"linear_{layer}", linear_vectors))
        if vectors.shape[1] != count:
            vectors = nn.transpose(compressed(f"residual_{layer}", count))
        both = nn.concat(fm.reshape(-1, fm_vectors, embedding_dim), linear, axis=1)
        vectors = nn.layer_norm(both + vectors)
    return nn.fc(stack(vectors.flatten(), hidden), x.outputs)
