"""When the tables take a step, and with which gradients."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from slotrain import InputError
from slotrain.pserver import StoreError
from slotrain.torch import EmbeddingBag
from tests.support.bags import ADAGRAD, SGD, Net, batch, column, loss, rows_of, train


@pytest.fixture
def bag():
    return EmbeddingBag(3, settings=SGD)


def moved(bag, *keys):
    """How far each key's row has come down from its first value."""
    return (rows_of(EmbeddingBag(3, settings=SGD), *keys) - rows_of(bag, *keys))[:, 0].tolist()


def test_reading_changes_nothing_and_finds_zeros_for_unknown_keys(bag):
    bag(column(1)).sum().backward()
    before, keys = bag.state_dict()["rows"], column(1, 2)
    expected = rows_of(bag, 1, 2) * torch.tensor([[1], [0]])
    for context in torch.no_grad, torch.inference_mode:
        with context():
            assert torch.equal(bag(keys), expected)
    for stop in bag.eval, lambda: bag.train().requires_grad_(False):
        stop()
        weights = torch.ones(2, 1, requires_grad=True)
        out = bag(keys, None, weights)
        assert torch.equal(out, expected)
        out.sum().backward()
        assert_close(weights.grad[:, 0], expected.sum(1))
    assert torch.equal(bag.state_dict()["rows"], before)


def test_a_forward_without_a_backward_leaves_nothing(bag):
    unused = bag(column(1, 2))
    bag(column(2, 3)).sum().backward()
    assert moved(bag, 1, 2, 3) == pytest.approx([0, 1, 1])
    assert bag.stats()["embedding"].keys == 2
    unused.sum().backward()
    assert moved(bag, 1, 2, 3) == pytest.approx([1, 2, 1])


def test_calls_in_one_pass_and_passes_without_sync_make_one_step():
    whole, called, passed, stepped = (EmbeddingBag(3, settings=ADAGRAD) for _ in range(4))
    parts = column(1, 2), column(2, 3, 3), column(2)
    whole(torch.cat(parts)).sum().backward()
    sum(called(part).sum() for part in parts).backward()
    with passed.no_sync():
        for part in parts[:-1]:
            passed(part).sum().backward()
    assert passed.stats()["embedding"].keys == 0
    passed(parts[-1]).sum().backward()
    for part in parts:
        stepped(part).sum().backward()
    states = [one.state_dict()["rows"] for one in (whole, called, passed, stepped)]
    assert [torch.equal(state, states[0]) for state in states] == [True, True, True, False]


def test_zero_grad_drops_what_was_held(bag):
    with bag.no_sync():
        bag(column(1)).sum().backward()
    bag.zero_grad()
    bag(column(2)).sum().backward()
    assert moved(bag, 1, 2) == pytest.approx([0, 1])


def test_backward_twice_needs_the_graph_and_sees_the_keys_once():
    bag = EmbeddingBag(3, settings=SGD | {"admit_after": 2})
    total = bag(column(1, 1, 2)).sum()
    with bag.no_sync():
        total.backward(retain_graph=True)
    total.backward(retain_graph=True)
    once = rows_of(bag, 1)
    total.backward()
    assert_close(rows_of(bag, 1), once - 2)
    assert bag.stats()["embedding"].keys == 1
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


def test_only_a_whole_backward_pass_trains(bag):
    def fail(gradient):
        raise KeyError

    weights = torch.ones(1, 1, requires_grad=True)
    asked = bag(column(1), None, weights).sum()
    torch.autograd.grad(asked, [weights, *bag.parameters()], retain_graph=True)
    asked.backward(inputs=[weights])
    first, second = bag(column(2)), bag(column(3))
    first.register_hook(fail)
    with pytest.raises(KeyError):
        (first + second).sum().backward()
    bag(column(4)).sum().backward()
    assert moved(bag, 1, 2, 3, 4) == pytest.approx([0, 0, 0, 1])


def test_the_caller_may_reuse_its_tensors(bag):
    keys, offsets = torch.tensor([1, 2, 2]), torch.tensor([0, 1], dtype=torch.int32)
    out = bag(keys, offsets).mul_(2)
    keys.fill_(3), offsets.fill_(0)
    out.sum().backward()
    assert moved(bag, 1, 2, 3) == pytest.approx([2, 2, 0])


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1e30])
def test_a_gradient_that_would_spoil_a_row_drops_its_step(bag, bad):
    with pytest.warns(RuntimeWarning, match="not finite"):
        bag(column(1, 2)).backward(torch.tensor([[1, 1, 1], [1, bad, 1]]))
    bag(column(2)).sum().backward()
    assert moved(bag, 1, 2) == pytest.approx([0, 1])


def test_a_schedule_scales_the_rate(bag):
    for bag.lr_scale in 0.5, 0, torch.tensor(2.0):
        bag(column(1)).sum().backward()
    bag.lr_scale = -1
    with pytest.raises(StoreError, match="lr_scale is -1"):
        bag(column(1)).sum().backward()
    assert moved(bag, 1) == pytest.approx([2.5])


def test_autocast_and_casts():
    with torch.autocast("cpu", torch.bfloat16):
        net = Net()
        assert net.bag(batch(0)).dtype == torch.float32
        total = loss(net, batch(0))
    total.backward()
    loss(plain := Net(), batch(0)).backward()
    assert_close(net.bag(batch(0)), plain.bag(batch(0)), atol=2e-3, rtol=0)
    assert train(Net().bfloat16(), [batch(0)]).bag(batch(0)).dtype == torch.bfloat16


@pytest.mark.filterwarnings("error")
def test_a_grad_scalers_scale_is_asked_for_and_undone(bag):
    with torch.autocast("cpu", torch.float16), pytest.raises(InputError, match="loss_scale"):
        bag(column(1))
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(bag.parameters())
    for factor in float("inf"), 1:
        bag.loss_scale = scaler.get_scale()
        with torch.autocast("cpu", torch.float16):
            total = factor * bag(column(1)).sum()
        scaler.scale(total).backward()
        scaler.step(optimizer)
        scaler.update()
    assert moved(bag, 1) == pytest.approx([1])


@pytest.mark.parametrize("way", ["checkpoint", "compile"])
def test_wrapped_networks_train_alike(way):
    net = Net()
    if way == "compile":
        net.compile(backend="aot_eager")
    else:
        net.forward = lambda keys: checkpoint(Net.forward, net, keys, use_reentrant=False)
    steps = [batch(number) for number in range(3)]
    assert_close(train(net, steps).scores(), train(Net(), steps).scores())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_refused(bag):
    with pytest.raises(InputError, match="cannot be traced"):
        torch.jit.trace(bag.eval(), column(1))
    with pytest.raises(InputError, match="or exported"):
        torch.export.export(bag, (column(1),), strict=False)


def test_threads_may_read_at_once():
    bag = train(Net(), [batch(0)]).bag.eval()
    batches = [batch(number, 300) for number in range(40)]
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(bag, batches), map(bag, batches)))


def test_closing(bag):
    total = bag(column(1)).sum()
    bag.close()
    bag.close()
    for use in total.backward, bag.stats, bag.state_dict, lambda: bag.eval()(column(1)):
        with pytest.raises(InputError, match="was closed"):
            use()


def test_a_module_that_is_dropped_frees_its_tables():
    net = train(Net(), [batch(0)])
    torch.autograd.grad(loss(net, batch(1)), list(net.parameters()))
    tables = weakref.ref(net.bag._tables)
    del net
    gc.collect()
    assert tables() is None


def test_lone_passes_over_one_graph_see_the_keys_once():
    bag = EmbeddingBag(3, settings={"admit_after": 2})
    total = bag(column(1)).sum()
    for _ in range(2):
        total.backward(retain_graph=True)
    assert bag.stats()["embedding"][:3] == (0, 0, 1)


def test_a_loss_that_is_kept_holds_no_keys(bag):
    out = bag(column(1))
    lookup = weakref.ref(out.grad_fn.lookup)
    out.sum().backward()
    assert lookup() is None
