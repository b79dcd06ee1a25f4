"""A follow job that publishes for serving only."""

import numpy as np
import pytest

from slotrain import Predictor, run_job
from slotrain._storage import Folder
from tests.support.jobs import contents

ROWS = [{"item": item, "user": item % 7} for item in range(300)]
NAMES = "full-000000", "delta-000001", "delta-000002", "full-000003"


@pytest.fixture
def job(tmp_path):
    """Each day's items lie further on, so that they come, cross `min_shows` and are evicted."""
    for day in range(len(NAMES)):
        (folder := tmp_path / f"days/{day}").mkdir(parents=True)
        items = np.random.default_rng(day).integers(40 * day, 40 * day + 120, 400)
        (folder / "part").write_text("".join(f"1 {n % 2} 1 {n} 1 {n % 7}\n" for n in items))
        (folder / "_SUCCESS").touch()
    slots = [{"name": "y", "kind": "label"}, *({"name": n, "kind": "sparse"} for n in ROWS[0])]
    return {
        "data": {"train": tmp_path / "days", "slots": slots},
        "model": {"name": "fm", "embedding_dim": 8},
        "train": {"batch_size": 50, "workers": 2},
        "tables": {"max_unseen_steps": 8, "sweep_every_steps": 2},
        "follow": {"idle_minutes": 0, "full_every": 3, "gate": None},
    }


@pytest.mark.parametrize(
    ("place", "min_shows"),
    [
        ("local", 0),
        ("local", 4),
        ("cluster", 4),
        *(pytest.param(*case, marks=pytest.mark.long) for case in (("cluster", 0), ("s3", 4))),
    ],
)
def test_each_update_scores_as_its_model_shrunk(job, command, tmp_path, request, place, min_shows):
    settings = [f"follow.shrink={{dtype: int8, min_shows: {min_shows}}}"]
    output = Folder(tmp_path / "run")
    if place != "local":
        request.getfixturevalue("ray_cluster")
        settings.append("cluster.servers=2")
    if place == "s3":
        output = Folder(request.getfixturevalue("s3").bucket("updates")("run"))
    summary = run_job(job | {"output": output.__fspath__()}, settings)
    assert summary["tables"]["linear/item"]["evicted"] > 0
    run_job(job | {"output": tmp_path / "whole"})
    predictor = Predictor(output.follow(f"published/{NAMES[0]}"))
    for name in NAMES:
        whole, small = tmp_path / "whole/published" / name, tmp_path / name
        command("shrink", whole, "-o", small, "--dtype", "int8", "--min-shows", min_shows)
        predictor.update(update := output.follow(f"published/{name}"))
        expected = Predictor(small).predict(ROWS)
        assert not np.array_equal(expected, Predictor(whole).predict(ROWS))
        assert np.array_equal(predictor.predict(ROWS), expected)
        assert np.array_equal(Predictor(update).predict(ROWS), expected)
        assert not [file for file in update.files() if "state" in file or "optimizer" in file]
    assert {file: update.read(file).tobytes() for file in update.files()} == contents(small)
    assert output.has("model/optimizer.safetensors")
