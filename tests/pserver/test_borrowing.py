"""Training on borrowed records leaves the servers as training on them would."""

import numpy as np
import pytest

from slotrain.pserver import faults
from slotrain.pserver.borrowing import BorrowedParameters
from slotrain.pserver.kernels.optimizers import OPTIMIZERS

LIFE = {"admit_after": 3, "decay": 0.9, "sweep_every_steps": 4}


@pytest.mark.parametrize(
    ("faulty", "precision"), [(False, "fp32"), (True, "fp32"), (False, "fp16")]
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_tables_have_the_same_bits(
    kit, open_parameters, inject_faults, tmp_path, optimizer, faulty, precision
):
    config = kit.config(
        3, 9, settings=LIFE | {"optimizer": {"name": optimizer}, "precision": precision}
    )
    plain, lender = open_parameters(config), open_parameters(config, 2)
    # The last steps do not fit the lower half of a record's travelling form.
    start = 2**16 - 10
    for parameters in plain, lender:
        for partition in parameters._partitions:
            partition.clear(partition.stats()._replace(steps=start))
    if faulty:
        inject_faults(0)
    borrowed, random = BorrowedParameters(lender), np.random.default_rng(0)
    drawn = [[np.unique(random.zipf(1.2, 60) % 400) for _ in range(2)] for _ in range(40)]
    for steps in range(7), range(7, 8), range(8, 30):
        borrowed.begin(0, steps.start)
        held = [[], []]
        # One window more is borrowed than is trained.
        for first in range(steps.start, steps.stop + 3, 3):
            wanted = [np.concatenate(own) for own in zip(*drawn[first : first + 3], strict=True)]
            borrowed.borrow(kit.keys(*map(np.setdiff1d, wanted, held)), first + 3)
            held = list(map(np.union1d, wanted, held))
        for step in steps:
            for parameters in plain, borrowed:
                push = kit.push(config, step, *drawn[step], seed=step)
                parameters.connect().exchange(push, None).wait()
        assert (
            borrowed.stats()["t0"].admitted == plain.stats()["t0"].keys - lender.stats()["t0"].keys
        )
        borrowed.give_back(steps.stop)
    plain.save(tmp_path / "plain")
    lender.save(tmp_path / "lender")
    assert kit.files(tmp_path / "plain") == kit.files(tmp_path / "lender")
    assert lender.stats()["t1"][:4] == plain.stats()["t1"][:4] and plain.stats()["t1"].waiting


def test_records_are_refused_after_another_writer_or_a_rollback(kit, open_parameters):
    config = kit.config(1)
    lender = open_parameters(config, 1)
    borrowed = BorrowedParameters(lender)
    borrowed.begin(0, 0)
    borrowed.borrow(kit.keys([7]), 2)
    for step in range(2):
        borrowed.connect().exchange(kit.push(config, step, [7]), None).wait()
    lender.connect().exchange(kit.push(config, 0, [8]), None).wait()
    with pytest.raises(faults.OutOfTurnError, match="step 0 came while step 1 is due"):
        borrowed.give_back(2)
    lender.start_at(1, 0)
    with pytest.raises(faults.OutOfTurnError, match="generation 0 is refused"):
        borrowed.give_back(2)
    assert lender.stats()["t0"].keys == 1


def test_a_row_that_comes_back_as_a_waiting_key_stays_a_row(kit, open_parameters):
    config = kit.config(1, settings={"optimizer": {"name": "sgd"}})
    lender = open_parameters(config, 1)
    lender.connect().exchange(kit.push(config, 0, [0]), None).wait()
    push = kit.push(config, 1, [0, 0])
    push.gradients = np.array([2**16, 1, 1, 0, 0, 2**17, 1, 1, 0, 5], np.float32)
    lender.connect_records().stores[0].exchange(push, None).wait()
    assert lender.stats()["t0"][:3] == (1, 1, 0)
    assert kit.rows(lender.connect(), config, [0]).tolist() == [5]
