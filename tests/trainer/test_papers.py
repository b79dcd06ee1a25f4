"""Models give the loss and the gradients of PyTorch versions of their papers."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

from slotrain import InputError
from slotrain.dataset.slots import Layout, Slot, expand
from slotrain.trainer import models
from slotrain.trainer.network.network import Network, named_views
from slotrain.trainer.nn.trace import trace
from tests.support.ops import random_batch

torch = pytest.importorskip("torch")
functional = torch.nn.functional
PAPERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/peers/papers.py"))

WIDTH, LENGTH = 8, 18
CLICK, BUY = Slot("click", "label"), Slot("buy", "label", loss_weight=0.5)
FEATURES = [
    Slot("user", "sparse"),
    Slot("item", "sparse"),
    Slot("genre", "sparse"),
    Slot("age", "dense", 2),
    Slot("weight", "weight"),
]
SEEN = Slot("seen", "sparse", table="item", max_len=LENGTH, target="item", floats="dwell")


class Step:
    """One training step of ours, with its weights and rows again as PyTorch's leaves."""

    def __init__(self, name, slots=(CLICK, BUY, *FEATURES), most_keys=3, **arguments):
        layout, random = Layout(slots), np.random.default_rng(0)
        self.graph = graph = trace(
            models.built_in(name), layout, {"embedding_dim": WIDTH, **arguments}
        )
        self.network = network = Network(graph, layout, seed=1)
        network.weights += random.normal(0, 0.1, len(network.weights))
        self.stage, self.batch = network.stage(), random_batch(layout, 70, random, most_keys)
        self.stage.load(self.batch)
        self.stage.rows[:] = random.normal(0, 0.3, len(self.stage.rows))
        self.ours = network.compile([*graph.logits.values(), *graph.names.values()], True)
        self.ours.run(self.stage)
        self.rows = leaf(self.stage.rows.reshape(-1, WIDTH))
        self.weights = {k: leaf(v) for k, v in named_views(graph, network.weights).items()}
        self._layers = itertools.count()

    def bags(self, slot, table):
        """For each row, the vectors of its keys."""
        number = [one.key_space for one in self.graph.tables].index(table)
        keys, starts = self.stage.keys
        places = {keys[place]: place for place in range(starts[number], starts[number + 1])}
        return [self.rows[[places[key] for key in bag]] for bag in by_row(self.batch[slot])]

    def __getitem__(self, slot):
        """Its numbers, or the sum of its keys' rows."""
        if isinstance(column := self.batch[slot], np.ndarray):
            return torch.tensor(column, dtype=torch.float64).reshape(self.batch.rows, -1)
        return torch.stack([bag.sum(0) for bag in self.bags(slot, slot)])

    def features(self, slots=("user", "item", "genre", "age")):
        return torch.cat([self[slot] for slot in slots], 1)

    def linear(self, x):
        """With the weights of the next layer that the model made."""
        name = f"fc_{next(self._layers)}"
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def mlp(self, x, layers):
        for _ in range(layers):
            x = self.linear(x).relu()
        return x

    def call(self, net, ours, *inputs):
        """A module's result from our weights. `ours` has, by its names, those not in layers."""
        linear = [n for n, m in net.named_modules() if isinstance(m, torch.nn.Linear)]
        norms = [n for n, m in net.named_modules() if isinstance(m, torch.nn.LayerNorm)]
        # Both sides make their layers in the same order.
        for n, name in enumerate(name for name in linear if f"{name}.weight" not in ours):
            ours[f"{name}.weight"] = self.weights[f"fc_{n}.weight"].T
            ours[f"{name}.bias"] = self.weights[f"fc_{n}.bias"]
        for n, name in enumerate(norms):
            ours[f"{name}.weight"] = self.weights[f"layer_norm_{n}.gain"]
            ours[f"{name}.bias"] = self.weights[f"layer_norm_{n}.bias"]
        return torch.func.functional_call(net, ours, inputs, strict=True)

    def log_loss(self, *chances):
        return sum(
            label.loss_weight
            * functional.binary_cross_entropy(chance, self[label.name], self["weight"])
            for label, chance in zip(self.batch.layout.labels, chances, strict=True)
        )

    def assert_gives(self, loss):
        loss.backward()
        assert self.ours.loss() == pytest.approx(loss.item(), 1e-5)
        for name, gradient in named_views(self.graph, self.network.gradients).items():
            assert self.weights[name].grad.any(), name
            assert_close(gradient, self.weights[name].grad)
        assert_close(self.stage.gradients.reshape(-1, WIDTH), self.rows.grad)


def leaf(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def by_row(column):
    return [part.tolist() for part in np.split(column.values, column.offsets[1:-1])]


def assert_close(ours, theirs):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, 0, 1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize(("heads", "blocks"), [(1, 1), (4, 2)])
def test_bst(heads, blocks):
    sizes = {"hidden": [12, 6], "heads": heads, "blocks": blocks, "expansion": 3}
    step = Step("bst", [CLICK, *FEATURES, *expand(SEEN)], LENGTH + 3, **sizes)
    net = PAPERS["Bst"](3 * WIDTH + 2, LENGTH, WIDTH, **sizes)

    def padded(bags):
        return torch.nn.utils.rnn.pad_sequence([bag[-LENGTH:] for bag in bags], batch_first=True)

    bags = step.bags("seen", "item")
    present = padded(torch.ones(len(bag), dtype=torch.bool) for bag in bags)
    assert not present.any(1).all()
    dwell = padded(map(torch.tensor, by_row(step.batch.key_weights_of("seen[dwell]")))).double()
    place, vectors = 24 + dwell.sign() * dwell.abs().log1p(), step.weights["seen[dwell]"]
    below, part = place.long(), place.frac()[..., None]
    history = padded(bags) + vectors[below].lerp(vectors[below + 1], part)
    own = {"places": step.weights["seen.places"]}
    logits = step.call(net, own, step.features(), step["item"], history, present)
    step.assert_gives(step.log_loss(logits.sigmoid()))


def test_wukong():
    sizes = {"embedding_dim": WIDTH, "hidden": [12], "layers": 2, "rank": 2, "fm_hidden": [9]}
    sizes |= {"fm_vectors": 3, "linear_vectors": 4}
    step, net = Step("wukong", [CLICK, *FEATURES], **sizes), PAPERS["Wukong"](3, 2, **sizes)
    own = {"layers.0.residual.weight": step.weights["residual_0"].T}
    for n in range(2):
        own[f"layers.{n}.y"] = step.weights[f"rank_{n}"]
        own[f"layers.{n}.linear.weight"] = step.weights[f"linear_{n}"].T
    vectors = torch.stack([step[slot] for slot in ("genre", "item", "user")], 1)
    step.assert_gives(step.log_loss(step.call(net, own, vectors, step["age"]).sigmoid()))


@pytest.mark.parametrize("levels", [1, 3])
def test_ple(levels):
    """Equations 2 to 7. The last level has no gate for the shared experts."""
    step = Step("ple", hidden=[9, 6], levels=levels, shared_experts=3, own_experts=2, tower=[5])

    def gate(selector, experts):
        return torch.einsum("re,erw->rw", step.linear(selector).softmax(1), torch.stack(experts))

    a = b = shared = step.features()
    for level in range(levels):
        common = [step.mlp(shared, 2) for _ in range(3)]
        of_a, of_b = ([step.mlp(task, 2) for _ in range(2)] for task in (a, b))
        a, b = gate(a, of_a + common), gate(b, of_b + common)
        shared = gate(shared, of_a + of_b + common) if level < levels - 1 else None
    step.assert_gives(step.log_loss(*(step.linear(step.mlp(t, 1)).sigmoid() for t in (a, b))))


def test_esmm():
    """Equation 3: the conversion rate is supervised only through its product with the click's."""
    step = Step("esmm", hidden=[9, 6])
    features = step.features()
    ctr, cvr = (step.linear(step.mlp(features, 2)).sigmoid() for _ in range(2))
    step.assert_gives(step.log_loss(ctr, ctr * cvr))
    for name, chance in {"click": ctr, "buy": ctr * cvr, "buy_given_click": cvr}.items():
        assert_close(step.ours.logits()[name], chance.logit())


@pytest.mark.parametrize(("ctr", "cvr", "both"), [(200, 300, 200), (-200, -300, -500), (200, 0, 0)])
def test_esmm_holds_where_a_chance_rounds_to_0_or_1(ctr, cvr, both):
    step = Step("esmm", hidden=[])
    step.network.weights[:] = 0
    step.network.assign({"fc_0.bias": np.float32([ctr]), "fc_1.bias": np.float32([cvr])})
    step.ours.run(step.stage)
    assert np.isfinite(step.ours.loss())
    np.testing.assert_allclose(step.ours.logits()["buy"], both, atol=1e-4)


@pytest.mark.parametrize("log_q", [True, False])
def test_two_tower(log_q):
    """Equations 3 and 4, with the normalisation and temperature of section 3, and hits masked."""
    towers = {"user": ["user", "age"], "item": ["item", "genre"]}
    step = Step("two_tower", **towers, hidden=[9], vector_dim=4, temperature=0.3, log_q=log_q)
    user, item = (
        functional.normalize(step.linear(step.mlp(step.features(own), 1)))
        for own in towers.values()
    )
    keys, offsets = step.batch["item"].values, step.batch["item"].offsets
    # A row with no item is like no other.
    bags = enumerate(itertools.pairwise(offsets))
    ids = torch.tensor([int(keys[a]) if a < b else -1 - row for row, (a, b) in bags])
    same = ids[:, None] == ids
    logits = user @ item.T / 0.3 - (same.double().mean(0).log() if log_q else 0)
    logits = logits.masked_fill(same.fill_diagonal_(False), -torch.inf)
    rewards = (step["click"] * step["weight"])[:, 0]
    step.assert_gives(-(rewards * logits.log_softmax(1).diagonal()).mean())
    names = step.graph.names
    assert_close(step.ours.value(names["user_vector"]), user / 0.3)
    assert_close(step.ours.value(names["item_vector"]), item)
    assert_close(step.ours.logits()["click"][:, 0], (user * item).sum(1) / 0.3)


@pytest.mark.parametrize(
    ("name", "labels", "arguments", "message"),
    [
        ("esmm", [CLICK], {}, "two labels of 0 or 1"),
        ("esmm", [Slot("kind", "label", classes=3), CLICK, BUY], {}, "first the click"),
        ("esmm", [CLICK, BUY, Slot("buy_given_click", "label")], {}, "name of one of the model's"),
        ("two_tower", [CLICK], {"user": ["usr"]}, "did you mean user"),
        ("two_tower", [CLICK], {"user": ["click"]}, "of the kind label"),
        ("two_tower", [CLICK], {"item": ["age", "item"]}, "sparse slot, and age is not one"),
    ],
)
def test_slots_that_do_not_fit_are_named(name, labels, arguments, message):
    with pytest.raises(InputError, match=message):
        trace(models.built_in(name), Layout([*labels, *FEATURES]), arguments)


def test_a_slot_in_neither_tower_is_named(caplog):
    trace(models.built_in("two_tower"), Layout([CLICK, *FEATURES]))
    assert "neither model.user nor model.item lists genre, age" in caplog.text
