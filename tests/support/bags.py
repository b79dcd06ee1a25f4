"""What the tests of slotrain.torch share."""

import torch

from slotrain.torch import EmbeddingBag

#: A row then changes by exactly minus its gradient.
SGD = {"optimizer": {"name": "sgd", "lr": 1}, "init_range": 1}
#: Its steps depend on how gradients are grouped, and on their scale.
ADAGRAD = {"optimizer": {"name": "adagrad", "lr": 0.1, "initial_accumulator": 0.01}}


def column(*keys):
    return torch.tensor(keys)[:, None]


def rows_of(bag, *keys):
    """As training would see them."""
    return bag(column(*keys)).detach()


class Net(torch.nn.Module):
    """It calls its tables twice."""

    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.bag = EmbeddingBag({"user": 4, "item": 3}, settings=ADAGRAD, **options)
        self.top = torch.nn.Sequential(
            torch.nn.Linear(14, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def forward(self, keys):
        return self.top(torch.cat([self.bag(keys[:, :, 0]), self.bag(keys[:, :, 1:])], 1))[:, 0]

    def scores(self):
        with torch.no_grad():
            return self(batch(-1, 200))


def batch(number, rows=16):
    return torch.randint(-20, 20, (rows, 2, 3), generator=torch.Generator().manual_seed(number))


def loss(net, keys):
    return (net(keys) - keys[:, 0, 0] % 3).square().sum() / max(len(keys), 1)


def train(net, batches):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for keys in batches:
        optimizer.zero_grad()
        loss(net, keys).backward()
        optimizer.step()
    return net
