"""The command line works on the oldest typer that the package allows."""

import os
import subprocess
import sys
import tomllib

from tests.installing import PIP
from zoo.store import ROOT


def test_the_oldest_typer_gives_help_and_names_a_missing_argument(tmp_path):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = next(need for need in needs if need.startswith("typer>=")).replace(">=", "==")
    install = [PIP, "install", "--no-deps", "--no-compile", "--target", tmp_path, oldest]
    subprocess.run(install, check=True, capture_output=True)
    for argv, code, expected in (
        (["--help"], 0, "compare"),
        (["lint", "--help"], 0, "--headers-only"),
        (["lint"], 2, "Missing argument"),
    ):
        done = subprocess.run(
            [sys.executable, "-m", "quantcheck", *argv],
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHONPATH": str(tmp_path), "TERM": "dumb"},
        )
        assert (done.returncode, expected in done.stdout + done.stderr) == (code, True), done.stderr
