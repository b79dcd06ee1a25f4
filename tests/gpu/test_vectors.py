import logging

import numpy as np
import pytest

from slotrain import run_job
from tests.support.vectors import OWN, given_rows, rows_of, vector_job


@pytest.mark.parametrize("frozen", [True, False])
def test_pretrained_rows_train_on_the_device_as_on_the_cpu(gpu, tmp_path, caplog, frozen):
    caplog.set_level(logging.INFO, "slotrain")
    job = vector_job(tmp_path)
    settings = "train.workers=1", "train.max_steps=6", f"{OWN}.frozen={frozen}"
    settings += f"{OWN}.init_range=1", "checkpoint.every_steps=3"
    expected = run_job(job, [*settings, f"output={tmp_path / 'cpu'}"])
    actual = run_job(job, [*settings, "train.device=gpu"])
    assert "with the tables in its memory" in caplog.text and "from here on" not in caplog.text
    assert actual["valid"]["logloss"] == pytest.approx(expected["valid"]["logloss"], 1e-5)
    rows, wanted = (rows_of(tmp_path / name / "model") for name in ("run", "cpu"))
    assert list(rows) == list(wanted) and (rows == given_rows()) == frozen
    np.testing.assert_allclose(list(rows.values()), list(wanted.values()), atol=1e-4)
