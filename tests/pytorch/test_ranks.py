"""Two processes under DistributedDataParallel, on real servers, against one with whole batches."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from slotrain.pserver.rpc.server import Server
from tests.pytorch.rank import CASES, STEPS
from tests.support.bags import Net, loss, train


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank's results, by case. They share one start, which takes seconds."""
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[2]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    loopback["PYTHONPATH"] = os.pathsep.join([str(root / "src"), str(root)])
    with contextlib.ExitStack() as stack:
        servers = {
            case.__name__: [stack.enter_context(Server()).address for _ in range(2)]
            for case in CASES
        }
        (folder / "servers.json").write_text(json.dumps(servers))
        command = [sys.executable, "-P", "-m", "tests.pytorch.rank"]
        processes = [subprocess.Popen([*command, rank, folder], env=loopback) for rank in "01"]
        for process in processes:
            stack.callback(process.kill)
        assert [process.wait(400) for process in processes] == [0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def alone(shares, decay=1):
    """The scores of one process, whose steps' losses count by these shares."""
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for number, (keys, share) in enumerate(zip(STEPS, shares, strict=True)):
        net.bag.lr_scale = decay**number
        optimizer.zero_grad()
        (share * loss(net, keys)).backward()
        optimizer.step()
    return net.scores()


def test_two_ranks_give_the_model_of_one(ranks):
    assert torch.equal(ranks[0]["even"], ranks[1]["even"])
    assert_close(ranks[0]["even"], train(Net(), STEPS).scores())


def test_ranks_resume_from_a_state_dict_and_from_a_snapshot(ranks):
    for results in ranks:
        scores, _, missing = results["resumed"]
        assert torch.equal(scores, results["even"])
        assert "nothing" in missing
    assert ranks[0]["resumed"][1] is None
    assert "only rank 0 saves" in ranks[1]["resumed"][1]


def test_a_rank_may_have_no_rows_or_run_out_of_batches(ranks):
    for results in ranks:
        assert_close(results["empty_batch"], alone([1] * 5 + [0.5]))
        assert_close(results["joined"], alone([1] * 3 + [0.5] * 3, decay=0.9))
        scores, misuse = results["joined_undivided"]
        assert_close(scores, alone([1] * 6))
        assert "DistributedDataParallel first" in misuse


def test_one_ranks_infinite_gradient_spoils_nothing_and_holds_up_nobody(ranks):
    for results, warnings in zip(ranks, [1, 0], strict=True):
        assert_close(results["not_finite"], (torch.tensor([0, 0.5]), warnings))


def test_a_rank_that_skips_a_step_is_named(ranks):
    assert "part 0 of step 0 did not arrive within 2 s; every rank must" in ranks[1]["left_out"]


def test_tables_that_the_ranks_do_not_share_are_refused_in_training(ranks):
    for results in ranks:
        scores, refusal = results["embedded"]
        assert_close(scores, alone([1] * 6))
        assert "each of the 2 ranks would train embedded tables of its own" in refusal
        assert "make it after init_process_group" in results["early"]


def test_the_manuals_example_trains_on_both_ranks(ranks):
    assert ranks[0]["manual"] == {"user": 2, "item": 1}
