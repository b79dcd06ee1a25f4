"""The manual says what the product does."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from slotrain.trainer.job.loading import load_job
from tests.support.jobs import slotrain

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_job_reference_is_current():
    for name, text in runpy.run_path(str(ROOT / "docs/job_reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "run docs/job_reference.py"


def test_every_link_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


SESSIONS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(
        re.findall(r"```sh\n(slotrain synth .*?)```", page.read_text(), re.S)
    )
}


@pytest.mark.long
@pytest.mark.parametrize("name", SESSIONS)
def test_examples_that_make_their_own_data_run(name, tmp_path):
    for line in SESSIONS[name].splitlines():
        slotrain(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
    assert list(tmp_path.rglob("summary.json"))


def test_the_kubernetes_manifest_holds_a_valid_job(tmp_path):
    config, ray_job = YAML(typ="safe").load_all(ROOT / "deploy/rayjob.yaml")
    (tmp_path / "job.yaml").write_text(config["data"]["job.yaml"])
    assert load_job(tmp_path / "job.yaml").cluster.servers == 2
    version = ray_job["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"\nray=={version}\n" in (ROOT / "constraints.txt").read_text()
