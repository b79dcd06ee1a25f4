"""Each row optimizer against its textbook form, in float64."""

import numpy as np
import pytest

from slotrain import InputError
from slotrain.pserver import TableConfig
from slotrain.pserver.kernels.optimizers import OPTIMIZERS, RowOptimizerConfig


def sgd(o, w, g, state, step, lr):
    return w - lr * (g + o.l2 * w)


def adagrad(o, w, g, state, step, lr):
    g = g + o.l2 * w
    state["squares"] = state.get("squares", o.initial_accumulator) + g * g
    return w - lr * g / (np.sqrt(state["squares"]) + o.eps)


def rowwise_adagrad(o, w, g, state, step, lr):
    g = g + o.l2 * w
    state["squares"] = state.get("squares", o.initial_accumulator) + np.mean(g * g)
    return w - lr * g / (np.sqrt(state["squares"]) + o.eps)


def adam(o, w, g, state, step, lr):
    g = g + o.l2 * w
    state["m"] = o.beta1 * state.get("m", 0) + (1 - o.beta1) * g
    state["v"] = o.beta2 * state.get("v", 0) + (1 - o.beta2) * g * g
    m, v = state["m"] / (1 - o.beta1**step), state["v"] / (1 - o.beta2**step)
    return w - lr * m / (np.sqrt(v) + o.eps)


def ftrl(o, w, g, state, step, lr):
    before = state.get("n", 0)
    n = state["n"] = before + g * g
    z = state["z"] = state.get("z", -o.beta * w / lr) + g - (np.sqrt(n) - np.sqrt(before)) / lr * w
    return -np.sign(z) * np.maximum(abs(z) - o.l1, 0) / ((o.beta + np.sqrt(n)) / lr + o.l2)


UNUSUAL = {
    "eps": 1e-3,
    "initial_accumulator": 0.3,
    "beta1": 0.8,
    "beta2": 0.9,
    "beta": 0.5,
    "l1": 0.7,
}


@pytest.mark.parametrize("width", [1, 8, 19])
@pytest.mark.parametrize("defaults", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_matches_the_textbook(kit, open_parameters, name, defaults, width):
    own = {} if defaults else {"l2": 0.1} | {key: UNUSUAL[key] for key in OPTIMIZERS[name].defaults}
    optimizer = RowOptimizerConfig(name=name, **own)
    config = kit.config(width, settings={"optimizer": optimizer, "init_range": 0.5})
    store = open_parameters(config).connect()
    everyone, random = np.arange(20), np.random.default_rng(0)
    rows = kit.rows(store, config, everyone, training=True).reshape(-1, width).astype(float)
    states = [{} for _ in everyone]
    for step in range(12):
        keys = random.permutation(everyone)[:14]
        push = kit.push(config, step, keys, seed=step)
        push.lr_scale = 0.5
        store.exchange(push, None).wait()
        for key, g in zip(keys, push.gradients.reshape(-1, width).astype(float), strict=True):
            rows[key] = globals()[name](optimizer, rows[key], g, states[key], step + 1, 0.025)
    np.testing.assert_allclose(kit.rows(store, config, everyone), rows.ravel(), atol=1e-5)


def test_every_setting_of_an_optimizer_is_a_job_key():
    named = {name for optimizer in OPTIMIZERS.values() for name in optimizer.defaults}
    assert named | {"name", "lr", "l2"} == set(RowOptimizerConfig.model_fields)


def test_bad_settings_are_input_errors_that_name_their_place():
    with pytest.raises(InputError, match=r"TableConfig\.settings\.optimizer\.lr: .* greater"):
        TableConfig(name="ids", width=2, settings={"optimizer": {"lr": -1}})


def test_a_setting_of_another_optimizer_is_refused():
    with pytest.raises(InputError, match="sgd has no beta1; it takes lr, l2"):
        RowOptimizerConfig(name="sgd", beta1=0.5)
