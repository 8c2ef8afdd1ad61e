"""The package, installed outside the checkout."""

import json
import subprocess
import sys
import zipfile
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from tests import installing


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return installing.build(tmp_path_factory.mktemp("sources"))


@pytest.mark.long
@pytest.mark.engine
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_compare_and_warns_where_there_is_no_vllm(
    sources, source, tiny_model, tmp_path
):
    venv = installing.install(sources[source], tmp_path, without=["vllm"])
    argv = ["compare", tiny_model(), tiny_model(), "--preset", "quick", "--max-new-tokens", "2"]
    done = subprocess.run([venv / "bin/quantcheck", *argv, "--json", "report.json"], cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["verdict"], report["run"]["engine"]) == (
        0,
        "warn",
        "transformers",
    )
    assert [finding["code"] for finding in report["findings"]] == ["vllm-untested"]


@pytest.mark.integration
def test_the_wheel_sets_no_upper_bound_and_asks_for_vllm_and_lm_eval_only_as_extras(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        lines = (
            wheel.read(f"quantcheck-{version('quantcheck')}.dist-info/METADATA")
            .decode()
            .splitlines()
        )
    needs = [
        Requirement(line.partition(": ")[2]) for line in lines if line.startswith("Requires-Dist")
    ]
    assert {bound.operator for need in needs for bound in need.specifier} == {">="}
    assert [need.name for need in needs if need.marker] == ["lm-eval", "vllm"]


@pytest.mark.integration
def test_importing_loads_nothing_heavy():
    heavy = "[name for name in ('torch', 'vllm', 'transformers', {}) if name in sys.modules]"
    code = (
        f"import sys, quantcheck; assert not {heavy.format(repr('pydantic'))}\n"
        f"[getattr(quantcheck, name) for name in quantcheck.__all__]; assert not {heavy.format('')}"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.integration
def test_pytest_finds_the_plugin_which_loads_nothing_until_it_is_used(sources, tmp_path):
    venv = installing.install(sources["wheel"], tmp_path)
    (project := tmp_path / "project").mkdir()
    (project / "test_unrelated.py").write_text(
        "import sys\n"
        "def test_modules(pytestconfig):\n"
        "    assert pytestconfig.getoption('--quantcheck-quant') == []\n"
        "    ours = {name for name in sys.modules if name.startswith('quantcheck.')}\n"
        "    assert ours == {'quantcheck._errors', 'quantcheck._pytest_plugin'}\n"
    )
    done = subprocess.run([venv / "bin/python", "-m", "pytest"], cwd=project, capture_output=True)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()
