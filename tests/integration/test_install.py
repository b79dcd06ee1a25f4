"""The package as users get it, run from outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_both_modes(tmp_path, source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=900)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (package,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", package)
    run("env/bin/slotrain", "synth", "clicks", "--rows", "20000")
    run("env/bin/slotrain", "train", "clicks/job.yaml", "output=local")
    run("env/bin/slotrain", "train", "clicks/job.yaml", "output=cluster", "cluster.servers=2")
    local, cluster = (
        json.loads((tmp_path / name / "summary.json").read_text()) for name in ("local", "cluster")
    )
    assert local["rows"]["trained"] == cluster["rows"]["trained"] == 20000
    assert local["valid"]["auc"] == pytest.approx(cluster["valid"]["auc"], abs=0.002)
