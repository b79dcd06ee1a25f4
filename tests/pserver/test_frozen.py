"""A frozen table's rows stay, and nothing of it is pushed."""

import numpy as np
import pytest

from slotrain.pserver import StoreConfig, TableConfig
from slotrain.pserver.borrowing import BorrowedParameters
from slotrain.pserver.rpc import service

EVICTING = {
    "sweep_every_steps": 2,
    "max_keys": 20,
    "max_unseen_steps": 1,
    "optimizer": {"name": "adam"},
}
KEYS = np.arange(0, 100, 2, dtype=np.uint64)
ROWS = np.random.default_rng(0).normal(size=(len(KEYS), 3)).astype(np.float32)


@pytest.fixture
def frozen(open_parameters):
    """The middle one of three tables is frozen."""

    def opened(servers, workers=1):
        tables = [
            TableConfig(name=f"t{n}", width=n + 2, settings=EVICTING | {"frozen": n == 1})
            for n in range(3)
        ]
        parameters = open_parameters(StoreConfig(tables=tables, workers=workers), servers)
        parameters.insert("t1", KEYS, ROWS, len(KEYS))
        return parameters

    return opened


@pytest.fixture
def pushed(monkeypatch):
    """Of each push that reaches a server, the number of keys by table."""
    counts, read = [], service._push

    def reading(message, shapes):
        summed = read(message, shapes)
        counts.append(np.diff(summed.push.keys.starts))
        return summed

    monkeypatch.setattr(service, "_push", reading)
    return counts


def test_its_rows_stay_on_any_servers_and_none_is_sent(kit, frozen, pushed, tmp_path):
    for servers in 0, 3:
        parameters = frozen(servers, workers=2)
        kit.train(parameters, range(6), universe=100)
        parameters.save(tmp_path / str(servers))
        store, config = parameters.connect(), parameters.config
        rows = kit.rows(store, config, [], range(100), [], training=True).reshape(-1, 3)
        assert np.array_equal(rows[::2], ROWS) and not rows[1::2].any()
        assert [own.evicted > 0 for own in parameters.stats().values()] == [True, False, True]
    assert kit.files(tmp_path / "0") == kit.files(tmp_path / "3")
    tensors = kit.tensors(tmp_path / "0")
    assert tensors["t1.optimizer"].shape == (len(KEYS), 0) and not tensors["t1.counts"].any()
    assert np.any(pushed, axis=0).tolist() == [True, False, True]


def test_its_borrowed_records_do_not_go_back(kit, frozen, pushed):
    borrowed = BorrowedParameters(frozen(2))
    borrowed.begin(0, 0)
    borrowed.borrow(kit.keys([1], [1, 2], [1]), 1)
    store, config = borrowed.connect(), borrowed.config
    store.exchange(kit.push(config, 0, [1], [1, 2], [1]), None).wait()
    assert kit.rows(store, config, [], [1, 2], []).tolist() == [0, 0, 0, *ROWS[1]]
    borrowed.give_back(1)
    assert np.sum(pushed, axis=0).tolist() == [1, 0, 1]
