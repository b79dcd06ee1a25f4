"""After a first job, or after `slotrain compile`, the kernel cache stays as it is."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from slotrain.dataset.formats import format_names
from tests.support.jobs import COMMAND, slotrain
from tests.support.models import GENERAL
from tests.support.tables import write_records

ROOT = Path(__file__).parents[2]
SLOTS = [
    {"name": "click", "kind": "label"},
    {"name": "1", "kind": "dense", "transform": "standardize"},
    {"name": "2", "kind": "sparse"},
    {"name": "3", "kind": "sparse", "table": "2", "max_len": 2, "target": "2"},
]
LINES = {
    "multislot": "1 {y} 1 {n} 1 {n} 2 7 {n}",
    "criteo": "{y}\t{n}\t{n}\tx{n}",
    "csv": "{y},{n},{n},x{n}",
    "slot_value": "click:{y} 1:{n} 2:{n} 3:7 3:{n}",
    "value_slot": "{y}:click {n}:1 {n}:2 7:3 {n}:3",
    "paddle_ctr_svm": "a b {y} {n}:1 {n}:2 7:3 {n}:3",
    "paddle_ctr_csv": "{y} {n} {n} 7,{n}",
    "libsvm": "{y} {n}:0.5 9:1",
    "libffm": "{y} 1:0:{n} 2:{n}:1 3:7:1 3:{n}:1",
    "vw": "{y} |1 a:{n} |2 {n} |3 7 {n}",
}
#: All its features are one slot.
LIBSVM_SLOTS = [SLOTS[0], {"name": "2", "kind": "sparse", "weights": "values"}]
ROWS = range(600)


def files_in(cache):
    return {path.name: path.stat().st_mtime_ns for path in cache.rglob("*") if path.is_file()}


@contextlib.contextmanager
def compiling_nothing(cache):
    before = files_in(cache)
    yield
    assert before and files_in(cache) == before


def write_job(folder, name):
    rows = folder / "rows"
    if name not in LINES:
        write_records(
            name, [{"click": n % 2, "1": n, "2": str(n), "3": [7, n]} for n in ROWS], rows
        )
    else:
        # The key tells the label in four rows of five: enough to learn, and no leak.
        lines = [LINES[name].format(y=(n + (n % 5 == 0)) % 2, n=n % 8) for n in ROWS]
        rows.write_text("\n".join(["click,1,2,3"] * (name == "csv") + lines))
    slots = LIBSVM_SLOTS if name == "libsvm" else SLOTS
    data = {"format": name, "train": str(rows), "valid": 0.2, "slots": slots}
    job = {"output": str(folder / "run"), "data": data, "train": {"batch_size": 64, "workers": 2}}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def use_model(folder):
    slotrain("eval", folder / "run", folder / "rows", "--importance", "--by", "2")
    slotrain("predict", folder / "run", folder / "rows", "-o", folder / "scores.csv")


def test_a_first_job_compiles_all_that_its_model_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := tmp_path / "cache"))
    job = write_job(tmp_path, "multislot"), "checkpoint.every_steps=3"
    said = slotrain("train", *job).stderr
    assert said.count("compiling kernels") == 1
    assert "warning" not in said
    with compiling_nothing(cache):
        use_model(tmp_path)
        (tmp_path / "run/summary.json").unlink()
        assert "from the checkpoint" in slotrain("train", *job).stderr


@pytest.fixture(scope="module")
def full_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    report = subprocess.check_output([*COMMAND, "compile"], env=environment, text=True)
    assert re.match(r"compiled [1-9]\d+ kernels in \S+ s, and found 0 ", report)
    assert report.endswith(f" {cache}\n")
    return cache


@pytest.fixture
def compiled(full_cache, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(full_cache))
    with compiling_nothing(full_cache):
        yield full_cache


@pytest.mark.long
def test_compile_leaves_out_no_kernel(compiled):
    """If this fails, have one of the calls in trainer/runtime/warming.py load the new kernel."""
    cached = {name.partition("-")[0] for name in files_in(compiled)}
    declared = {
        f"{path.stem if kind == 'jit' else 'entry'}.{name}"
        for folder in ("dataset", "pserver", "trainer", "src/slotrain/_native")
        for path in (ROOT / folder).rglob("*.py")
        for kind, name in re.findall(r"^@(jit|kernel)\b.*\ndef (\w+)", path.read_text(), re.M)
    }
    assert cached == declared
    assert slotrain("compile").stdout.startswith("compiled 0 kernels")


@pytest.mark.long
@pytest.mark.parametrize("name", format_names())
def test_no_format_compiles_after_compile(name, compiled, tmp_path):
    job = write_job(tmp_path, name)
    slotrain("check", job)
    slotrain("train", job, "data.dataset=queue", "train.mode=async", "train.precision=bf16")
    use_model(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", [*GENERAL, "two_tower"])
def test_no_model_compiles_after_compile(name, compiled, tmp_path):
    settings = f"model.name={name}", "train.optimizer.clip_norm=1", "data.sample_negatives=0.5"
    settings += ("model.user=[1, 3]", "model.item=[2]") * (name == "two_tower")
    evicting = "tables.max_keys=3", "tables.sweep_every_steps=2"
    slotrain("train", write_job(tmp_path, "csv"), *settings, *evicting)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dataset", "mode"), [("multislot", "in_memory", "sync"), ("csv", "queue", "async")]
)
def test_no_cluster_compiles_after_compile(name, dataset, mode, compiled, tmp_path):
    settings = f"data.dataset={dataset}", f"train.mode={mode}", "cluster.servers=2"
    valid = f"data.valid={tmp_path / 'rows'}", f"data.shuffle={dataset != 'queue'}"
    slotrain("train", write_job(tmp_path, name), *settings, *valid, "cluster.readers=2")


@pytest.mark.long
def test_serving_compiles_nothing_after_compile(compiled, tmp_path):
    slotrain("train", write_job(tmp_path, "csv"))
    slotrain("inspect", tmp_path / "run")
    slotrain("export", tmp_path / "run", "-o", tmp_path / "exported")
    script = "import slotrain; slotrain.Predictor('run').predict({'1': 0.5, '2': 'a', '3': [7]})"
    subprocess.run([*COMMAND[:2], "-c", script], cwd=tmp_path, check=True)
