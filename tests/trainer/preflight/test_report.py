"""`slotrain check`."""

import logging

import numpy as np
import pytest

from slotrain.errors import InputError
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.preflight import sampling
from slotrain.trainer.preflight.memory import expected_keys
from slotrain.trainer.preflight.report import check_job

SLOTS = [
    {"name": "label", "kind": "label"},
    {"name": "x", "kind": "dense"},
    {"name": "tags", "kind": "sparse"},
    {"name": "never", "kind": "sparse"},
]
LINES = "1 1 1 0 3 5 6 7 0\n1 0 0 0 0\n1 0 1 2.5 1 5 0\n1 0 1 1 2 5 8 0\n"


@pytest.fixture
def check(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("slotrain"), "handlers", [caplog.handler])

    def check(text, *overrides):
        (tmp_path / "part").write_text(text)
        job = {
            "output": str(tmp_path / "run"),
            "data": {"slots": SLOTS, "train": str(tmp_path / "part")},
        }
        lines = check_job(load_job(job, overrides))
        assert not (tmp_path / "run").exists()
        return [" ".join(line.split()) for line in lines]

    return check


def test_report(check, caplog):
    lines = check(LINES * 1000)
    assert lines[0].endswith(", 4,000 rows")
    assert "x dense 75.0% 0 to 2.5, mean 0.875" in lines
    assert "tags sparse 75.0% 1.50, most 3 4" in lines
    assert "click rate of label: 25.00%" in lines
    # A row has 1.5 keys, two offsets, a dense value and a label: 28 bytes.
    assert "rows: 109 KiB" in lines
    assert any(line.startswith("tables:") and line.endswith("for 4 keys") for line in lines)
    assert "slot never is never filled" in caplog.text


def test_estimates_for_fp16_and_a_disk(check, caplog, tmp_path):
    text = "".join(f"1 0 1 0 1 {key} 0\n" for key in range(20_000))

    def sizes(*settings):
        lines = check(text, "model.embedding_dim=64", *settings)
        return [line for line in lines if line.startswith(("tables:", "disk:"))]

    # A key takes 276 bytes, or 148 in fp16, and 16 in the index.
    assert sizes() == ["tables: 5.6 MiB for 20,000 keys"]
    assert sizes("tables.precision=fp16") == ["tables: 3.1 MiB for 20,000 keys"]
    disk = f"tables.disk={tmp_path}/scratch/rows"
    assert sizes(disk, f"tables.server_memory_gb={2**-9}") == [
        "tables: 2.0 MiB for 20,000 keys",
        "disk: up to 6.6 MiB in tables.disk",
    ]
    assert "outgrow" not in caplog.text and not (tmp_path / "scratch").exists()
    sizes(disk, f"tables.server_memory_gb={2**-12}")
    assert "the index stays in memory" in caplog.text


def test_a_sample_stands_for_the_whole(check, monkeypatch):
    monkeypatch.setattr(sampling, "_ROWS", 10)
    lines = check(LINES * 25_000, "cluster.readers=2")
    assert "about 100,000 rows, 32,768 sampled" in lines[0]
    assert "rows: 2.7 MiB, or 1.3 MiB for each reader" in lines
    assert "a sample of its data" in lines[-1]


def test_faults_are_found(check):
    with pytest.raises(InputError, match="line 5, slot tags: 'x' is not"):
        check(LINES + "1 1 0 1 x 0\n")
    assert any("bad lines: 1" in line for line in check(LINES + "1 1\n", "data.max_bad_lines=1"))
    with pytest.raises(InputError, match="no rows"):
        check("\n")
    with pytest.raises(InputError, match=r"data.valid: no file matches"):
        check(LINES, "data.valid=absent")


def test_expected_keys_of_a_power_law():
    keys = np.random.default_rng(0).zipf(1.3, 400_000)
    assert expected_keys(keys[:20_000], 20) == pytest.approx(len(np.unique(keys)), rel=0.15)
