"""Progressive Layered Extraction (Tang et al. 2020): each label has experts of its own too."""

from slotrain.trainer import nn
from slotrain.trainer.models._arguments import Count, Rate, Size, Sizes


def ple(
    x: nn.Inputs,
    embedding_dim: Size = 8,
    hidden: Sizes = (64,),
    levels: Count = 2,
    shared_experts: Count = 2,
    own_experts: Count = 1,
    tower: Sizes = (32,),
    batch_norm: bool = False,
    dropout: Rate = 0.0,
) -> dict[str, nn.Tensor]:
    def stack(inputs: nn.Tensor, sizes: Sizes) -> nn.Tensor:
        return nn.mlp(inputs, sizes, batch_norm=batch_norm, dropout=dropout)

    def experts(inputs: nn.Tensor, count: int) -> list[nn.Tensor]:
        return [stack(inputs, hidden)[:, None] for _ in range(count)]

    def mixed(inputs: nn.Tensor, opinions: list[nn.Tensor]) -> nn.Tensor:
        gate = nn.fc(inputs, len(opinions), "softmax")
        return (nn.concat(*opinions, axis=1) * gate[..., None]).sum(axis=1)

    shared = nn.concat(x.embed_flat("embedding", embedding_dim), x.dense)
    paths = dict.fromkeys(x.labels, shared)
    for level in range(levels):
        common = experts(shared, shared_experts)
        own = {label: experts(path, own_experts) for label, path in paths.items()}
        paths = {label: mixed(path, own[label] + common) for label, path in paths.items()}
        if level + 1 < levels:
            shared = mixed(shared, [one for some in (*own.values(), common) for one in some])
    return {label: nn.fc(stack(path, tower), x.labels[label]) for label, path in paths.items()}
