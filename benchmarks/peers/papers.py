"""BST and Wukong in PyTorch, from their papers. Each takes embeddings that are already looked up.

The tests hold slotrain's models to them, and `peer_bst.py` times one.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


def mlp(sizes: Sequence[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    """The last layer is linear."""
    layers = ((nn.Linear(*pair), activation()) for pair in itertools.pairwise(sizes))
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def leaky_relu() -> nn.Module:
    return nn.LeakyReLU(inplace=True)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.first_norm = nn.LayerNorm(width)
        self.feed_forward = mlp([width, expansion * width, width], leaky_relu)
        self.second_norm = nn.LayerNorm(width)

    def forward(self, items: Tensor, mask: Tensor | None) -> Tensor:
        parts = (p.unflatten(2, (self.heads, -1)) for p in self.project(items).chunk(3, 2))
        visible = None if mask is None else mask[:, None, None]
        mixed = scaled_dot_product_attention(*(p.transpose(1, 2) for p in parts), visible)
        items = self.first_norm(items + self.merge(mixed.transpose(1, 2).flatten(2)))
        return self.second_norm(items + self.feed_forward(items))


class Bst(nn.Module):
    """Chen et al. 2019, but a place's vector is added to its item's, and not joined to it."""

    def __init__(
        self,
        others: int,
        length: int,
        width: int,
        hidden: Sequence[int],
        heads: int,
        blocks: int = 1,
        expansion: int = 4,
    ) -> None:
        super().__init__()
        self.places = nn.Parameter(0.01 * torch.randn(length, width))
        self.blocks = nn.ModuleList(
            TransformerBlock(width, heads, expansion) for _ in range(blocks)
        )
        self.top = mlp([others + (1 + length) * width, *hidden, 1], leaky_relu)

    def forward(
        self, others: Tensor, target: Tensor, history: Tensor, present: Tensor | None = None
    ) -> Tensor:
        items = torch.cat([target[:, None], history + self.places], 1)
        mask = None if present is None else nn.functional.pad(present, (1, 0), value=True)
        for block in self.blocks:
            items = block(items, mask)
        items = items if mask is None else items * mask[..., None]
        return self.top(torch.cat([others, items.flatten(1)], 1))


class WukongLayer(nn.Module):
    """With the optimised FM, which compresses the pairs by a learnt Y."""

    def __init__(
        self, count: int, width: int, fm: int, linear: int, rank: int, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.y = nn.Parameter(torch.randn(count, rank) / count)
        self.pairs_norm = nn.LayerNorm(count * rank)
        self.fm = mlp([count * rank, *hidden, fm * width], nn.ReLU)
        self.linear = nn.Linear(count, linear, bias=False)
        self.residual = nn.Linear(count, fm + linear, bias=False) if count != fm + linear else None
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        fm = self.fm(self.pairs_norm((x @ x.mT @ self.y).flatten(1))).unflatten(1, (-1, x.shape[2]))
        residual = x if self.residual is None else self.residual.weight @ x
        return self.norm(torch.cat([fm, self.linear.weight @ x], 1) + residual)


class Wukong(nn.Module):
    """Zhang et al. 2024."""

    def __init__(
        self,
        slots: int,
        dense: int,
        embedding_dim: int,
        hidden: Sequence[int],
        layers: int,
        fm_vectors: int,
        linear_vectors: int,
        rank: int,
        fm_hidden: Sequence[int],
    ) -> None:
        super().__init__()
        counts = [slots + 1, *[fm_vectors + linear_vectors] * layers]
        sizes = embedding_dim, fm_vectors, linear_vectors, rank, fm_hidden
        self.bottom = nn.Linear(dense, embedding_dim)
        self.layers = nn.Sequential(*(WukongLayer(count, *sizes) for count in counts[:-1]))
        self.top = mlp([counts[-1] * embedding_dim, *hidden, 1], nn.ReLU)

    def forward(self, vectors: Tensor, dense: Tensor) -> Tensor:
        return self.top(
            self.layers(torch.cat([vectors, self.bottom(dense)[:, None]], 1)).flatten(1)
        )
