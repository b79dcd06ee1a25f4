import numpy as np
import pytest

from slotrain.dataset.slots import Layout, Slot
from slotrain.trainer.network import Network
from slotrain.trainer.nn import concat
from tests.support.ops import check_op, random_batch, traced

SLOTS = [
    Slot("label", "label"),
    Slot("user", "sparse"),
    Slot("item", "sparse", table="items"),
    Slot("unused", "sparse"),
    Slot("history", "sparse", table="items", pool="mean"),
]


def two_embeddings(x):
    deep = x.embed("deep", 3, ["history", "user", "item"])
    return concat(deep.flatten(), x.embed("wide", 1, ["item"]).flatten())


@pytest.mark.parametrize("width", [1, 8, 19])
def test_lookup(width):
    check_op(lambda x: x.embed("e", width), SLOTS)


def test_embeddings_that_share_keys():
    check_op(two_embeddings, SLOTS)


@pytest.mark.parametrize("seed", range(5))
def test_a_stage_lists_each_key_once_with_its_counts(seed):
    layout = Layout(SLOTS)
    graph, _ = traced(two_embeddings, layout)
    stage = Network(graph, layout, seed).stage()
    for rows in (3, 60, 9):
        batch = random_batch(layout, rows, np.random.default_rng(seed)).slice(2, rows)
        stage.load(batch)
        for number, table in enumerate(graph.tables):
            expected = {}
            for index, slot in enumerate(layout.sparse):
                if (slot.table or slot.name) != table.key_space:
                    continue
                values, offsets = batch[slot.name]
                for row in range(batch.rows):
                    first = stage.offsets[row * len(layout.sparse) + index]
                    for place, key in enumerate(values[offsets[row] : offsets[row + 1]], first):
                        shows, clicks = expected.get(key, (0, 0))
                        expected[key] = shows + 1, clicks + batch.labels[row, 0]
                        assert (
                            stage.keys.values[stage.keys.starts[number] + stage.places[place]]
                            == key
                        )
            own = slice(*stage.keys.starts[number : number + 2])
            listed = zip(stage.keys.values[own], stage.shows[own], stage.clicks[own], strict=True)
            assert list(listed) == [(key, *counts) for key, counts in expected.items()]
