"""The examples of the pages on models and on the Python API."""

import re
from pathlib import Path

from slotrain import Trainer, nn

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(example, names)
    return names


def test_the_examples_run(clicks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clicks").symlink_to(clicks.parent)
    names = run_examples("python.md")
    assert names["summary"]["valid"]["auc"] > 0.5
    assert (tmp_path / "runs/second/model.json").exists()
    trainer = Trainer(run_examples("models.md")["net"], names["train"])
    trainer.train_from_dataset(names["train"])
    assert trainer.infer_from_dataset(names["valid"])["auc"] > 0.5


def test_every_function_of_nn_is_listed():
    page = (DOCS / "models.md").read_text()
    functions = [name for name in nn.__all__ if name.islower()]
    assert [name for name in functions if not re.search(rf"`{name}[`(]", page)] == []
