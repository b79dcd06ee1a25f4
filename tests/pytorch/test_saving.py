"""No way of keeping a model loses its rows."""

import copy
import io

import pytest
import safetensors.torch
import torch

from slotrain import InputError
from slotrain.pserver import StoreError
from slotrain.torch import EmbeddingBag
from tests.support.bags import SGD, Net, batch, column, rows_of, train

STEPS = [batch(number) for number in range(6)]


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def loaded(state, assign=False, **options):
    net = train(Net(**options), [batch(9) + 100])
    net.load_state_dict(state, assign=assign)
    return net


WAYS = {
    "state_dict": lambda net: loaded(through_a_file(net.state_dict(), weights_only=True)),
    "assign": lambda net: loaded(through_a_file(net.state_dict()), assign=True),
    "safetensors": lambda net: loaded(
        safetensors.torch.load(safetensors.torch.save(net.state_dict()))
    ),
    "pickle": lambda net: through_a_file(net, weights_only=False),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_goes_on_as_the_original_would(way):
    original = train(Net(), STEPS[:3])
    before = original.scores()
    resumed = train(WAYS[way](original), STEPS[3:])
    assert torch.equal(original.scores(), before)
    train(original, STEPS[3:])
    assert torch.equal(resumed.scores(), original.scores())
    assert torch.equal(resumed.state_dict()["bag.rows"], original.state_dict()["bag.rows"])


def test_snapshots_and_deltas_move_between_embedded_tables_and_servers(start_servers, tmp_path):
    first = train(Net(persistent=False), STEPS[:2])
    first.bag.save(tmp_path / "0")
    train(first, STEPS[2:3]).bag.save(tmp_path / "1", parent=tmp_path / "0")
    assert "bag.rows" not in first.state_dict()
    second = loaded(first.state_dict(), persistent=False, servers=start_servers(3))
    assert second.bag.load(tmp_path / "1").keys["user"] == first.bag.stats()["user"].keys
    third = loaded(train(second, STEPS[3:5]).state_dict(), persistent=False)
    second.bag.save(tmp_path / "2")
    third.bag.load(tmp_path / "2")
    assert torch.equal(train(third, STEPS[5:]).scores(), train(Net(), STEPS).scores())
    second.bag.close()


def test_what_does_not_fit_is_refused(tmp_path):
    bag = EmbeddingBag({"a": 3}, settings=SGD)
    bag(column(1)).sum().backward()
    state, before = bag.state_dict(), rows_of(bag, 1)
    EmbeddingBag({"b": 3}).save(tmp_path)
    with pytest.raises(InputError, match="has no table a, only b"):
        bag.load(tmp_path)
    with pytest.raises(InputError, match=r"table a has width 2 in .*but 3 here"):
        bag.load_state_dict(EmbeddingBag({"a": 2}).state_dict())
    flipped = state["rows"].clone()
    flipped[-1] ^= 1
    for rows in state["rows"][:-1], flipped, state["rows"].half():
        with pytest.raises(InputError, match="damaged"):
            bag.load_state_dict(state | {"rows": rows})
    with pytest.raises(RuntimeError, match=r'Missing key.*"rows"'):
        bag.load_state_dict(EmbeddingBag(3, persistent=False).state_dict())
    assert torch.equal(rows_of(bag, 1), before)
    with pytest.raises(RuntimeError, match=r'(?s)Missing key.*"rows.b".*Unexpected.*"rows.a"'):
        EmbeddingBag({"b": 3}).load_state_dict(state)
    assert bag.load(tmp_path, strict=False).new == ["a"]


def test_a_jobs_tables_load(train, tmp_path):
    summary = train("train.max_steps=3", "model.embedding_dim=4")
    bag = EmbeddingBag({"embedding/C1": 4})
    bag.load(tmp_path / "run/model/tables")
    assert bag.stats()["embedding/C1"].keys == summary["tables"]["embedding/C1"]["keys"] > 0


def test_loaded_rows_can_be_frozen(tmp_path):
    bag, keys = EmbeddingBag(4), torch.tensor([[1], [2]])
    bag(keys[:1]).sum().backward()
    bag.save(tmp_path / "rows")
    frozen = EmbeddingBag(4, settings={"frozen": True})
    frozen.load(tmp_path / "rows")
    frozen(keys).sum().backward()
    assert torch.equal(frozen(keys), bag.eval()(keys))


def test_servers_keep_the_rows_and_serve_one_trainer(start_servers, monkeypatch):
    monkeypatch.setenv("SLOTRAIN_TOKEN", "secret")
    servers = start_servers(2, token="secret")
    first, second = (EmbeddingBag(3, settings=SGD, servers=servers) for _ in range(2))
    start = rows_of(first, 1)
    for trainer in first, first, second:
        trainer(column(1)).sum().backward()
        torch.testing.assert_close(rows_of(second, 1), start := start - 1)
    with pytest.raises(StoreError, match="has another EmbeddingBag"):
        first(column(1)).sum().backward()
    with pytest.raises(InputError, match="on servers cannot be copied"):
        copy.deepcopy(second)
    embedded = EmbeddingBag(3, settings=SGD)
    embedded.load_state_dict(second.state_dict())
    torch.testing.assert_close(rows_of(embedded, 1), start)
    first.close()
    second.close()
