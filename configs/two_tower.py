"""A two-tower retrieval model that learns from clicks alone. two_tower.yaml runs it."""

from slotrain import nn


def net(x: nn.Inputs, width: int = 16, negatives: int = 4) -> nn.Output:
    def tower(slot: str) -> nn.Tensor:
        return nn.fc(nn.fc(x.embed("embedding", width, [slot]).flatten(), 64, "relu"), width)

    user, item = tower("user"), tower("item")
    # A row's negatives are the items of other rows.
    candidates = [item] + [nn.shuffle_batch(item) for _ in range(negatives)]
    scores = nn.concat(*((user * one).sum(axis=1, keepdims=True) for one in candidates))
    clicked_first = nn.softmax_cross_entropy(scores, labels=x["click"] * 0, weights=x["click"])
    return nn.Output(loss=clicked_first, logits=(user * item).sum(axis=1))
