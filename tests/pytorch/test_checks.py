"""The compiled checks, against NumPy."""

import numpy as np

from slotrain.torch.checks import GRADIENT_MAX, load_checks, narrow_offsets, scale_gradients


def test_one_wrong_value_is_found_anywhere():
    load_checks()
    random = np.random.default_rng(0)
    for length in range(1, 80):
        given = np.append(0, random.integers(0, 3, length - 1).cumsum())
        keys, offsets = int(given[-1]), np.empty(length, np.int32)
        given[random.integers(length)] += random.choice([0, 0, -1, 1, 2**32])
        rise = given[0] == 0 and given[-1] == keys and (np.diff(given) >= 0).all()
        assert narrow_offsets(given, keys, offsets) == rise
        assert np.array_equal(offsets, given.astype(np.int32))

        floats = random.normal(size=length).astype(np.float32)
        floats[random.integers(length)] = random.choice([0, 2e15, -9e15, np.inf, np.nan])
        expected = floats / 4
        assert scale_gradients(floats, np.float32(0.25)) == (abs(expected) < GRADIENT_MAX).all()
        assert np.array_equal(floats, expected, equal_nan=True)
