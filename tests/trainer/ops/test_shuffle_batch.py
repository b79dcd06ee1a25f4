import numpy as np
import pytest

from slotrain import InputError
from slotrain.trainer.nn import shuffle_batch


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint64"])
@pytest.mark.parametrize("shape", [(2, 3), (10, 1), (4, 5, 3), (2, 2, 3, 7)])
def test_every_row_goes_where_the_index_says(shape, dtype):
    x = (np.random.default_rng(0).random(shape) * 2**60).astype(dtype)
    rows = x.reshape(-1, shape[-1])
    for seed in range(20):
        shuffled = out, index, _ = shuffle_batch(x, seed)
        assert (out.shape, out.dtype, index.dtype) == (shape, dtype, np.int64)
        assert sorted(index) == list(range(len(rows)))
        assert (index != np.arange(len(rows))).all()
        assert (out.reshape(rows.shape)[index] == rows).all()
        assert (shuffled.gradient(out) == x).all()


@pytest.mark.parametrize(("shape", "rows"), [((), 1), ((5,), 1), ((1, 4), 1), ((0, 4), 0)])
def test_fewer_than_two_rows_stay(shape, rows):
    x = np.random.default_rng(0).random(shape)
    out, index, _ = shuffle_batch(x)
    assert np.array_equal(out, x)
    assert index.tolist() == [0] * rows


def test_a_seed_fixes_the_order_and_gives_the_next():
    x = np.arange(50.0)[:, None]
    first = shuffle_batch(x, 42)
    for same in ({"seed": np.array([42])}, {"seed": [], "startup_seed": 42}, {"startup_seed": 42}):
        assert (shuffle_batch(x, **same).out == first.out).all()
    assert (shuffle_batch(x, first.next_seed, startup_seed=42).out != first.out).any()
    assert [shuffle_batch(x, seed).next_seed for seed in (0, 1, 42)] == [16807, 16807, 705894]


def test_a_row_goes_to_every_other_place_alike():
    places = [shuffle_batch(np.zeros((5, 1)), seed).shuffle_index[0] for seed in range(4000)]
    np.testing.assert_allclose(np.bincount(places), [0, 1000, 1000, 1000, 1000], rtol=0.1)


@pytest.mark.parametrize("seed", [1.5, "7", [1, 2]])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(InputError, match="one whole number"):
        shuffle_batch(np.zeros((3, 1)), seed)
