"""The manual's fenced blocks, and a reader who follows a page from top to bottom."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

from slotrain import run_job
from tests.support.jobs import COMMAND

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


class Block(NamedTuple):
    language: str
    text: str


def blocks(page):
    found = re.findall(r"^ *```(.*)\n((?s:.*?))^ *```$", PAGES[page].read_text(), re.MULTILINE)
    return [Block(language, textwrap.dedent(text)) for language, text in found]


class Reader:
    """It works in the current folder, where the page's files must be."""

    def __init__(self, tools):
        python = [sys.executable, "-P"]
        for name, command in {"slotrain": COMMAND, "python": python, "python3": python}.items():
            (tools / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            (tools / name).chmod(0o755)
        path = f"{tools}:{os.environ['PATH']}"
        self._environment = os.environ | {"PATH": path}
        self._environment.pop("RAY_ADDRESS", None)
        self._log = tools / "log"
        #: What the page's Python has defined so far.
        self.names = {}

    def follow(self, block):
        {"sh": self._sh, "python": self._python, "yaml": self._yaml}[block.language](block.text)

    def _sh(self, text):
        with self._log.open("w") as log:
            shell = subprocess.Popen(
                ["bash", "-exo", "pipefail", "-c", text],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            assert shell.wait(1200) == 0, self._log.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        assert "Traceback" not in self._log.read_text()

    def _python(self, text):
        exec(text, self.names)

    def _yaml(self, text):
        """It is a job, or else slots or sections that take their place in `job.yaml`."""
        yaml = YAML(typ="safe")
        shown, job = yaml.load(text), {}
        if "output" not in shown:
            job = yaml.load(Path("job.yaml"))
        if isinstance(shown, list):
            shown = {"data": job["data"] | {"slots": shown}}
        summary = run_job(job | shown, ["follow.idle_minutes=0"] * ("follow" in shown), fresh=True)
        assert summary["rows"]["trained"]
