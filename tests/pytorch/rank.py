"""One of the two processes of test_ranks.py: python -m tests.pytorch.rank RANK FOLDER"""

import contextlib
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from slotrain import SlotrainError
from slotrain.torch import EmbeddingBag
from slotrain.torch.ranks import Ranks
from tests.support.bags import SGD, Net, batch, column, loss, rows_of, train
from tests.support.manual import blocks

STEPS = [batch(number) for number in range(6)]


def halves(rank, steps):
    return [keys[rank::2] for keys in steps]


def fault_of(work):
    try:
        work()
    except SlotrainError as error:
        return str(error)


def even(rank, servers, folder):
    return train(DistributedDataParallel(Net(servers=servers)), halves(rank, STEPS)).module.scores()


def resumed(rank, servers, folder):
    ddp = train(DistributedDataParallel(net := Net(servers=servers)), halves(rank, STEPS[:2]))
    state = {name: value.clone() for name, value in net.state_dict().items()}
    train(ddp, halves(rank, STEPS[:1]))
    net.load_state_dict(state)
    train(ddp, halves(rank, STEPS[2:3]))
    refusal = fault_of(lambda: net.bag.save(folder / "saved"))
    state = {name: value.clone() for name, value in net.top.state_dict().items()}
    train(ddp, halves(rank, STEPS[:1]))
    missing = fault_of(lambda: net.bag.load(folder / "nothing"))
    net.bag.load(folder / "saved")
    net.top.load_state_dict(state)
    return train(ddp, halves(rank, STEPS[3:])).module.scores(), refusal, missing


def empty_batch(rank, servers, folder):
    steps = [*halves(rank, STEPS[:-1]), STEPS[-1][: 16 * rank]]
    net = Net(servers=servers, process_group=dist.new_group([0, 1]))
    return train(DistributedDataParallel(net, static_graph=True), steps).module.scores()


def joined(rank, servers, folder):
    """Rank 0 runs out of data. Each step has two passes, and a rate of its own."""
    ddp = DistributedDataParallel(net := Net(servers=servers))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    steps = halves(rank, STEPS[:3]) + STEPS[3:] * rank
    with Join([ddp, net.bag]):
        for number, keys in enumerate(steps):
            net.bag.lr_scale = 0.9**number
            optimizer.zero_grad()
            with ddp.no_sync(), net.bag.no_sync():
                (loss(ddp, keys[::2]) / 2).backward()
            (loss(ddp, keys[1::2]) / 2).backward()
            optimizer.step()
    return net.scores()


def joined_undivided(rank, servers, folder):
    ddp = DistributedDataParallel(net := Net(servers=servers), find_unused_parameters=True)
    with Join([ddp, net.bag], divide_by_initial_world_size=False):
        train(ddp, STEPS * rank)
    scores = net.scores()
    Join([net.bag, ddp])
    return scores, fault_of(lambda: net(STEPS[0]))


def not_finite(rank, servers, folder):
    bag = EmbeddingBag(1, settings=SGD, servers=servers, process_group=dist.group.WORLD)
    before = rows_of(bag, 0, 1)
    with warnings.catch_warnings(record=True) as told:
        (bag(column(rank)) / rank).sum().backward()
    return (before - rows_of(bag, 0, 1))[:, 0], len(told)


def left_out(rank, servers, folder):
    """Rank 0 only helps to begin. Nothing but the servers' wait for it has the short deadline."""
    meet = Ranks.meet
    with mock.patch.object(Ranks, "meet", lambda ranks, group, _: meet(ranks, group, 300)):
        bag = EmbeddingBag(1, servers=servers, timeout_s=2)
    if rank:
        return fault_of(bag(column(1)).sum().backward)
    bag._tables.ranks.once("train", bag._tables._take_over)


def embedded(rank, servers, folder):
    alone = [dist.new_group([number]) for number in range(2)][rank]
    own, net = train(Net(process_group=alone), STEPS), Net()
    net.load_state_dict(own.state_dict())
    return net.scores(), fault_of(lambda: train(net, STEPS))


def manual(rank, servers, folder):
    names = {"torch": torch, "EmbeddingBag": EmbeddingBag}
    exec(blocks("pytorch.md")[-1].text, names)
    with contextlib.chdir(folder):
        names["train_rank"]([(torch.tensor([[rank, 5]]), torch.ones(1, 1))] * (1 + rank), servers)
    return EmbeddingBag({"user": 16, "item": 8}).load(folder / "tables/shared").keys


CASES = [even, resumed, empty_batch, joined, joined_undivided]
CASES += not_finite, left_out, embedded, manual


def main(rank, folder):
    torch.set_num_threads(1)
    servers = json.loads((folder / "servers.json").read_text())
    with contextlib.closing(EmbeddingBag(1, servers=servers["embedded"])) as early:
        dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
        results = {"early": fault_of(lambda: early(column(1)))}
    for case in CASES:
        results[case.__name__] = case(rank, servers[case.__name__], folder)
        dist.barrier()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
