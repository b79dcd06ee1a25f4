"""What a call gives and learns, held to torch.nn.EmbeddingBag."""

import itertools
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from slotrain import InputError
from slotrain.pserver import TableConfig
from slotrain.torch import EmbeddingBag
from tests.support.bags import SGD, rows_of

KEYS = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63), 2**32, 2**32 + 1, 7, 2**53, 2**53 + 1])
WIDTHS, FEATURES = {"a": 8, "b": 3, "c": 21}, ["a", "a", "b", "c", "a"]
ADAGRAD = {"optimizer": {"name": "adagrad", "lr": 0.1, "eps": 1e-3}, "init_range": 1}


def first_rows(name):
    return EmbeddingBag({name: WIDTHS[name]}, settings=ADAGRAD)(KEYS[:, None]).detach()


def draw(form, rows, features):
    """Places in KEYS and offsets, as we take them; and each bag's length, feature by feature."""
    if form == "offsets":
        lengths = torch.randint(4, (features * rows,))
        return torch.randint(len(KEYS), (lengths.sum(),)), lengths.cumsum(0) - lengths, lengths
    shape = (rows, features) if form == "2-D" else (rows, features, 3)
    return torch.randint(len(KEYS), shape), None, torch.full([features * rows], (*shape, 1)[2])


@pytest.mark.parametrize(
    ("form", "mode", "weighted", "servers"),
    [
        *itertools.product(["2-D", "3-D", "offsets"], ["sum", "mean"], [False, True], [0]),
        ("offsets", "mean", True, 2),
    ],
)
def test_many_tables_train_as_pytorchs_do(form, mode, weighted, servers, start_servers):
    addresses = start_servers(servers)
    ours = EmbeddingBag(WIDTHS, features=FEATURES, mode=mode, settings=ADAGRAD, servers=addresses)
    plain = {name: first_rows(name).requires_grad_() for name in WIDTHS}
    optimizer = torch.optim.Adagrad(plain.values(), lr=0.1, eps=1e-3)
    for rows in 37, 1, 0, 5, 40:
        places, offsets, lengths = draw(form, rows, len(FEATURES))
        weights = torch.rand(places.shape, requires_grad=True) if weighted else None
        got = ours(KEYS[places], offsets, weights)
        if not rows:
            assert got.shape == (0, 48)
            got.sum().backward()
            continue
        factors = weights if weighted else torch.ones(places.shape)
        if offsets is None:
            places, factors = places.transpose(0, 1).flatten(), factors.transpose(0, 1).flatten()
        if mode == "mean":
            factors = factors / lengths.repeat_interleave(lengths)
        pooled = [
            torch.nn.functional.embedding_bag(
                places,
                plain[name],
                lengths.cumsum(0) - lengths,
                mode="sum",
                per_sample_weights=factors,
            )[number * rows : (number + 1) * rows]
            for number, name in enumerate(FEATURES)
        ]
        expected, above = torch.cat(pooled, 1), torch.randn(rows, 48)
        assert_close(got, expected, atol=1e-4, rtol=1e-4)
        optimizer.zero_grad()
        expected.backward(above)
        optimizer.step()
        if weighted:
            of_weights, weights.grad = weights.grad, None
        got.backward(above)
        if weighted:
            assert_close(weights.grad, of_weights, atol=1e-4, rtol=1e-4)
    learned = ours.eval()(KEYS[:, None].expand(-1, len(FEATURES)))
    assert_close(learned, torch.cat([plain[name] for name in FEATURES], 1), atol=1e-4, rtol=1e-4)
    assert {stats.keys for stats in ours.stats().values()} == {len(KEYS)}
    ours.close()


@pytest.mark.parametrize("options", [{}, {"mode": "sum"}, {"padding_idx": 2}])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_one_table_takes_what_pytorchs_takes(options, include_last_offset):
    options = options | {"include_last_offset": include_last_offset}
    ours = EmbeddingBag(5, settings=SGD, **options)
    start = EmbeddingBag(5, settings=SGD)(torch.arange(6)[:, None]).detach()
    theirs = torch.nn.EmbeddingBag.from_pretrained(start, freeze=False, **options)
    offsets = torch.tensor([0, 0, 2, 3, 7, 7], dtype=torch.int32)
    flat = torch.tensor([1, 2, 2, 0, 5, 5, 3], dtype=torch.int32)
    for given in [torch.randint(6, (4, 9)).T], [flat, offsets]:
        theirs.zero_grad()
        assert_close(ours(*given), theirs(*given))
        ours(*given).square().sum().backward()
        theirs(*given).square().sum().backward()
        theirs.weight.data -= theirs.weight.grad
    assert_close(ours(flat, offsets), theirs(flat, offsets))


def test_padding_takes_its_weights_with_it():
    bag = EmbeddingBag(2, mode="sum", padding_idx=2**64 - 1, settings=SGD)
    rows, weights = rows_of(bag, 4, 5), torch.tensor([[2.0, 9, 3]], requires_grad=True)
    out = bag(torch.tensor([[4, -1, 5]]), None, weights)
    assert_close(out[0], 2 * rows[0] + 3 * rows[1])
    out.sum().backward()
    assert_close(weights.grad[0], torch.tensor([rows[0].sum(), 0, rows[1].sum()]))
    assert bag.stats()["embedding"].keys == 2


def test_a_key_is_its_64_bits_whatever_its_type():
    bag = EmbeddingBag(4)
    signed = bag(torch.tensor([[-1]]))
    assert torch.equal(bag(torch.tensor([[2**64 - 1]], dtype=torch.uint64)), signed)
    assert torch.equal(bag(torch.tensor([[-1]], dtype=torch.int32)), signed)
    assert not torch.equal(bag(torch.tensor([[2**32 - 1]])), signed)


def test_each_table_has_its_own_settings_and_counts_every_sighting():
    bag = EmbeddingBag(
        [
            TableConfig(name="rare", width=2, settings={"admit_after": 3}),
            TableConfig(name="few", width=2, settings={"max_keys": 1, "sweep_every_steps": 2}),
        ]
    )
    keys = torch.tensor([[1, 1], [2, 2], [1, 1]])
    bag(keys).sum().backward()
    assert [(one.keys, one.waiting) for one in bag.stats().values()] == [(0, 2), (2, 0)]
    (bag(keys[:1]) + bag(keys[:2])).sum().backward()
    assert [(one.keys, one.waiting) for one in bag.stats().values()] == [(1, 1), (1, 0)]


FLAT, BLOCK = torch.arange(4), torch.zeros(3, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([BLOCK.float()], "input must be a tensor of whole numbers.*not torch.float32"),
        ([BLOCK.bool()], "not torch.bool"),
        ([[[1, 2]]], "not list"),
        ([FLAT], r"must be \[rows, 2\] or \[rows, 2, keys\], not \[4\]"),
        ([BLOCK.T], r"not \[2, 3\]"),
        ([BLOCK[:1, :1].expand(2**30, 2)], "2,147,483,648 keys; the most is"),
        ([BLOCK, FLAT], "must be 1-D"),
        ([FLAT, FLAT.double()], "offsets must be a tensor of whole numbers"),
        ([FLAT, FLAT[:3]], r"include_last_offset=False there must be rows \* 2 offsets, not 3"),
        ([FLAT, FLAT[:0]], "offsets must rise"),
        ([FLAT, torch.tensor([1, 2])], "offsets must rise from 0 to at most the 4 keys"),
        ([FLAT, torch.tensor([0, 5])], "offsets must rise"),
        ([FLAT, torch.tensor([0, -1])], "offsets must rise"),
        ([FLAT, torch.tensor([0, 2**32 + 1])], "offsets must rise"),
        ([FLAT, torch.tensor([0, 3, 2, 4])], "offsets must rise"),
        ([BLOCK, None, BLOCK], "must be a tensor of floats"),
        ([BLOCK, None, torch.ones(2, 3)], r"shape \[2, 3\], but input has \[3, 2\]"),
    ],
)
def test_bad_input_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        EmbeddingBag({"a": 2, "b": 2})(*given)


@pytest.mark.parametrize("offsets", [[], [0, 3], [0, 5]])
def test_a_last_offset_is_the_number_of_keys(offsets):
    with pytest.raises(InputError, match="offsets"):
        EmbeddingBag(2, include_last_offset=True)(FLAT, torch.tensor(offsets, dtype=torch.int64))


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (0, {}, "table embedding.width"),
        ({}, {}, "tables must be a width"),
        ([8, 8], {}, "tables must be a width"),
        (8, {"mode": "max"}, "sum or mean"),
        (8, {"padding_idx": 2**64}, "a key of 64 bits"),
        (8, {"settings": {"admit_afte": 2}}, "did you mean admit_after"),
        ([TableConfig(name="a", width=1)], {"settings": {}}, "settings of its own"),
        ({"user": 8}, {"features": ["usr"]}, "no table usr; did you mean user"),
        ({"u": 8}, {"features": "u"}, "must be a list"),
        (8, {"servers": "127.0.0.1:1"}, "must be a list"),
    ],
)
def test_bad_arguments_are_refused(tables, options, message):
    with pytest.raises(InputError, match=message):
        EmbeddingBag(tables, **options)


def test_pytorch_is_optional():
    code = """
import inspect, sys
sys.modules["torch"] = None
import slotrain
inspect.getmembers(slotrain)
slotrain.torch
"""
    told = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stderr
    assert told.endswith("slotrain.torch needs: pip install 'slotrain[torch]'\n")
