"""Save what this version writes, for every later one to open. Run it once for each release:

python -m tests.promises.make_fixtures
"""

import contextlib
import csv
import json
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np

from slotrain import Predictor, run_job
from slotrain._storage import Folder
from slotrain.pserver.snapshots import files
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.job.run import run
from slotrain.trainer.network import saved
from slotrain.trainer.serving.inspection import rows_of_value

HERE = Path(__file__).parent
FIXTURES = HERE / "fixtures"
JOBS = ("daily", "plain")
#: Both jobs are cut off in the middle of a pass over their data.
CUT_STEP = 7
FULL, DELTA = "daily/published/full-000000", "daily/published/delta-000001"
CHECKPOINTS = {job: f"{job}/checkpoints/step-{CUT_STEP:010}" for job in JOBS}
MODELS = (FULL, DELTA, *CHECKPOINTS.values())
#: Since 0.2.0: by the version of its delta's tables, the settings of a run of ranker.yaml.
FORMS = {2: [], 3: ["follow.shrink={dtype: int8, min_shows: 2}"], 4: ["tables.precision=fp16"]}
#: A run knows its data by absolute path and time, and git keeps neither.
_NOWHERE, _DATA_TIME_NS = "/fixture", 1_700_000_000 * 10**9
_CITIES = ["Oslo", "São Paulo", "007", "7.0", "-3", "18446744073709551615", ""]


def unpack(fixture, folder):
    """A copy in which the runs can go on."""
    shutil.copytree(fixture, folder)
    _move_paths(folder, _NOWHERE, str(folder.resolve()))
    _set_times(folder)


def scores(model):
    return Predictor(model).predict(rows_to_score())


def rows_to_score():
    with open("score.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def rows_of_a_city(model):
    """Saved numbers as they are, so no processor may change a bit of them."""
    fields = ("table", "key", "state", "shows", "clicks", "last_step", "weights")
    rows = rows_of_value(model, "city=São Paulo")["rows"]
    return [[row[field] for field in fields] for row in rows]


def outcome(job, output, *overrides):
    """Run a job to its end, and give what the processor cannot change but by rounding."""
    summary = run_job(f"{job}.yaml", [f"output={output}", *overrides])
    counted = ("keys", "admitted", "waiting", "evicted")
    counts = {
        "rows": {name: summary["rows"][name] for name in ("read", "trained", "held_out")},
        "steps": summary["steps"],
        "tables": {name: [own[key] for key in counted] for name, own in summary["tables"].items()},
    }
    return {"counts": counts, "scores": scores(f"{output}/model").round(7).tolist()}


def going_on_from(model):
    """A new run from a model, on the last day's data."""
    job, _, name = model.split("/")
    settings = f"train.init_from={model}", "follow=null", "data.train=days/2"
    return outcome(job, f"from-{job}-{name}", *settings)


def _write_rows(path, count, seed):
    random = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.write("request,click,size,weight,price,views,time,city,item,tags,seen\n")
        for number in range(count):
            city, price = random.integers(len(_CITIES)), round(random.normal(20, 5), 1)
            cells = (
                f"r{number}",
                int(3 * (city % 2) - 1.5 + (price - 20) / 10 > random.logistic()),
                city % 3,
                random.integers(1, 3),
                price if number % 11 else "",
                random.integers(-1, 99),
                1_700_000_000 + random.integers(10**6),
                _CITIES[city],
                random.integers(15) + 4 * (seed % 3),
                "|".join(random.choice(["a", "b", "c"], number % 3)),
                "|".join(map(str, random.integers(0, 30, number % 4))),
            )
            file.write(",".join(map(str, cells)) + "\n")


def _set_times(folder):
    for path in folder.glob("days/*/*"):
        os.utime(path, ns=(_DATA_TIME_NS, _DATA_TIME_NS))


def _move_paths(folder, old, new):
    old, new = (json.dumps(path)[:-1] for path in (old, new))
    for path in folder.glob("*/run.json"):
        path.write_text(path.read_text().replace(old, new))
    for path in folder.glob("*/checkpoints/*/model.json"):
        content = json.loads(path.read_text().replace(old, new))
        own = saved.FORMAT._replace(name=content.pop("format"), version=content.pop("version"))
        del content["checksum"]
        own.write(Folder(path.parent), path.name, content)


class _CutError(Exception):
    pass


def _cut_off(job):
    def watch(status):
        if status["checkpoint_step"] == CUT_STEP:
            raise _CutError

    with contextlib.suppress(_CutError):
        run(load_job(f"{job}.yaml"), False, watch)
    for checkpoint in sorted(Path(job, "checkpoints").iterdir())[:-1]:
        shutil.rmtree(checkpoint)
    # Nothing of the machine that made them is kept.
    status = json.loads(Path(job, "status.json").read_text())
    Path(job, "status.json").write_text(json.dumps(status | {"processes": [], "seconds": {}}))


def _publish(version):
    """A full model of two shards, and a delta of one. Nothing else of the run is kept."""
    published = Path("from-ranker", "published")
    with mock.patch.object(files, "bits_for", lambda *_: 1 - any(published.glob("*/model.json"))):
        run_job("ranker.yaml", ["output=from-ranker", *FORMS[version]], fresh=True)
    shutil.rmtree(published / "delta-000002")
    return [
        f"{one}" for one in sorted(published.rename(f"ranker-{version}").iterdir(), reverse=True)
    ]


def ranker_from(model):
    return outcome(
        "ranker", "from-ranker", f"train.init_from={model}", "follow=null", "data.train=days/2"
    )


def make(target):
    if target.exists():
        sys.exit(f"{target} exists, and a released version's fixtures never change")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder = Path.cwd()
        recipe = HERE / "recipe"
        shutil.copytree(recipe, folder, ignore=shutil.ignore_patterns("_*"), dirs_exist_ok=True)
        for day in range(3):
            _write_rows(folder / f"days/{day}/part.csv", 48, seed=day)
            (folder / f"days/{day}/_SUCCESS").touch()
        _write_rows(folder / "score.csv", 12, seed=4)
        _set_times(folder)
        for job in JOBS:
            _cut_off(job)
        updates = {version: _publish(version) for version in FORMS}
        shutil.rmtree("from-ranker")
        models = [*MODELS, *(model for own in updates.values() for model in own)]
        expected = {
            "updates": updates,
            "scores": {model: scores(model).round(7).tolist() for model in models},
            "rows": {model: rows_of_a_city(model) for model in MODELS},
            "uninterrupted": {job: outcome(job, f"from-start-{job}") for job in JOBS},
            "init_from": {model: going_on_from(model) for model in MODELS},
        }
        for version in 2, 4:
            expected["init_from"][updates[version][-1]] = ranker_from(updates[version][-1])
            shutil.rmtree("from-ranker")
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        _move_paths(folder, str(folder), _NOWHERE)
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("from-*", "__pycache__"))


if __name__ == "__main__":
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())
    make(FIXTURES.resolve() / project["project"]["version"])
