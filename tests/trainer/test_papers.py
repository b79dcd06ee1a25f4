"""Models give the loss and the gradients of their PyTorch versions, from the same weights."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from slotrain.dataset.slots import Layout, Slot, expand
from slotrain.trainer import models
from slotrain.trainer.network.network import Network, named_views
from slotrain.trainer.nn.trace import trace
from tests.support.ops import random_batch

torch = pytest.importorskip("torch")
PAPERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/peers/papers.py"))

WIDTH, LENGTH = 8, 18
SLOTS = [
    Slot("click", "label"),
    Slot("price", "dense", 3),
    Slot("item", "sparse"),
    Slot("user", "sparse"),
]
SEEN = Slot("seen", "sparse", table="item", max_len=LENGTH, target="item", floats="age")


class Step:
    """One of slotrain's, with its inputs as PyTorch's tensors."""

    def __init__(self, name, slots, **arguments):
        layout, random = Layout(slots), np.random.default_rng(0)
        self.graph = graph = trace(models.built_in(name), layout, arguments)
        self.network = network = Network(graph, layout, seed=1)
        network.weights += random.normal(0, 0.1, len(network.weights))
        self.stage = stage = network.stage()
        stage.load(random_batch(layout, 64, random, most_keys=LENGTH + 3))
        stage.rows[:] = random.normal(0, 0.3, len(stage.rows))
        self.computed = network.compile([], training=True)
        self.computed.run(stage)
        self.rows = torch.tensor(stage.rows, dtype=torch.float64, requires_grad=True)
        self.dense = torch.tensor(stage.batch.dense).double()

    def bags(self, slot, table):
        """For each row, the vectors of its keys."""
        stage, number = self.stage, [one.key_space for one in self.graph.tables].index(table)
        keys = stage.keys.values[stage.keys.starts[number] : stage.keys.starts[number + 1]].tolist()
        vectors = self.rows[stage.row_starts[number] :][: len(keys) * WIDTH].view(-1, WIDTH)
        return [vectors[[keys.index(key) for key in bag]] for bag in by_row(stage.batch[slot])]

    def pooled(self, *slots):
        sums = [torch.stack([bag.sum(0) for bag in self.bags(slot, slot)]) for slot in slots]
        return torch.stack(sums, 1)

    def hold_to(self, theirs, logits):
        """`theirs` has PyTorch's parameters by our names, each with a view in our order of axes."""
        assert set(theirs) == set(self.graph.parameters)
        with torch.no_grad():
            for name, (_, view) in theirs.items():
                view(theirs[name][0]).copy_(torch.tensor(self.network.parameters[name]))
        labels = torch.tensor(self.stage.batch.labels).double()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits(), labels)
        loss.backward()
        assert self.computed.loss() == pytest.approx(loss.item(), 1e-5)
        ours = named_views(self.graph, self.network.gradients) | {"rows": self.stage.gradients}
        for name, (parameter, view) in (theirs | {"rows": (self.rows, torch.clone)}).items():
            expected = view(parameter.grad).numpy()
            assert expected.any(), name
            np.testing.assert_allclose(ours[name], expected, 0, 1e-4 * abs(expected).max(), name)


def by_row(column):
    return [part.tolist() for part in np.split(column.values, column.offsets[1:-1])]


def as_it_is(parameter):
    return parameter, torch.detach


def layers_of(net):
    """Both sides make their layers in the same order."""
    found = {}
    linear = [m for m in net.modules() if isinstance(m, torch.nn.Linear) and m.bias is not None]
    for n, layer in enumerate(linear):
        found |= {f"fc_{n}.weight": (layer.weight, torch.t), f"fc_{n}.bias": as_it_is(layer.bias)}
    for n, layer in enumerate(m for m in net.modules() if isinstance(m, torch.nn.LayerNorm)):
        found[f"layer_norm_{n}.gain"] = as_it_is(layer.weight)
        found[f"layer_norm_{n}.bias"] = as_it_is(layer.bias)
    return found


@pytest.mark.parametrize(("heads", "blocks"), [(1, 1), (4, 2)])
def test_bst(heads, blocks):
    sizes = {"hidden": [12, 6], "heads": heads, "blocks": blocks, "expansion": 3}
    step = Step("bst", [*SLOTS, *expand(SEEN)], embedding_dim=WIDTH, **sizes)
    net = PAPERS["Bst"](2 * WIDTH + 3, LENGTH, WIDTH, **sizes).double()
    of_age = torch.zeros(49, WIDTH, dtype=torch.float64, requires_grad=True)

    def padded(bags):
        return torch.nn.utils.rnn.pad_sequence([bag[-LENGTH:] for bag in bags], batch_first=True)

    def logits():
        single, bags = step.pooled("item", "user"), step.bags("seen", "item")
        present = padded(torch.ones(len(bag), dtype=torch.bool) for bag in bags)
        assert not present.any(1).all()
        ages = padded(map(torch.tensor, by_row(step.stage.batch.key_weights_of("seen[age]"))))
        step_of_age = 24 + ages.double().sign() * ages.abs().log1p()
        below, part = step_of_age.long(), step_of_age.frac()[..., None]
        history = padded(bags) + of_age[below].lerp(of_age[below + 1], part)
        return net(torch.cat([single.flatten(1), step.dense], 1), single[:, 0], history, present)

    own = {"seen.places": as_it_is(net.places), "seen[age]": as_it_is(of_age)}
    step.hold_to(layers_of(net) | own, logits)


def test_wukong():
    sizes = {"embedding_dim": WIDTH, "hidden": [12], "layers": 2, "rank": 2, "fm_hidden": [9]}
    sizes |= {"fm_vectors": 3, "linear_vectors": 4}
    step, net = Step("wukong", SLOTS, **sizes), PAPERS["Wukong"](2, 3, **sizes).double()
    own = {"residual_0": (net.layers[0].residual.weight, torch.t)}
    for n, layer in enumerate(net.layers):
        own |= {f"rank_{n}": as_it_is(layer.y), f"linear_{n}": (layer.linear.weight, torch.t)}
    step.hold_to(layers_of(net) | own, lambda: net(step.pooled("item", "user"), step.dense))
