"""Adding a check takes one folder and one registration."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import quantcheck
from quantcheck._checks import registry

PACKAGE = Path(quantcheck.__file__).parent
TOY = Path(__file__).with_name("toy")


@pytest.fixture
def run_with_toy(tmp_path):
    """Run the command from a copy of the package that has the toy check."""
    checks = shutil.copytree(PACKAGE, tmp_path / "src/quantcheck") / "_checks"
    shutil.copytree(TOY, checks / "toy")
    source = (checks / "registry.py").read_text("utf-8")
    registered = source.replace("_FOLDERS = (\n", '_FOLDERS = (\n    "toy",\n')
    (checks / "registry.py").write_text(registered, "utf-8")

    def run(*argv):
        variables = {
            "PYTHONPATH": str(tmp_path / "src"),
            "QUANTCHECK_CACHE": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-m", "quantcheck", *map(str, argv)]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.engine
@pytest.mark.integration
def test_a_new_check_shows_in_the_terminal_the_json_and_the_html(
    run_with_toy, tiny_model, changed, short_flags, tmp_path
):
    quantized = changed(
        tiny_model(), lambda copy: copy.multiply("model.layers.0.mlp.down_proj", 40)
    )
    saved, page = tmp_path / "report.json", tmp_path / "report.html"
    outputs = ("--json", saved, "--html", page)
    ended = run_with_toy(
        "compare", tiny_model(), quantized, *short_flags, "--engine", "transformers", *outputs
    )
    assert "toy-grew" in ended.stdout, ended.stdout + ended.stderr

    report = json.loads(saved.read_text("utf-8"))
    assert {check["name"]: check["status"] for check in report["checks"]}["toy"] == "ran"
    (finding,) = (finding for finding in report["findings"] if finding["code"] == "toy-grew")
    assert finding["evidence"]["growth"] > 2
    assert finding["location"] == {"layer": 0, "module": "model.layers.0"}
    assert "toy-grew" in page.read_text("utf-8")

    waived = run_with_toy(
        "judge", saved, "--allow", "toy-grew", "--json", saved.with_stem("waived")
    )
    findings = json.loads(saved.with_stem("waived").read_text("utf-8"))["findings"]
    assert [finding["code"] for finding in findings if finding["allowed"]] == ["toy-grew"], waived


def test_every_folder_is_registered():
    folders = {path.parent.name for path in (PACKAGE / "_checks").glob("*/__init__.py")}
    assert folders == registry.SPECS.keys()


def test_each_step_runs_after_those_of_the_checks_that_it_depends_on():
    steps = registry.in_dependency_order("measure", "compare")
    order = [step.__module__.split(".")[2] for step in steps]
    # A crash in the first pass is the model's own, since nothing is hooked yet.
    assert order[0] == "generation"
    for position, folder in enumerate(order):
        assert not set(registry.SPECS[folder].depends_on) & set(order[position:])
