"""The package, installed outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.zoo.store import ROOT

PIP = ROOT / ".cache/installer/bin/pip"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A git repository of the project as it stands, and a wheel built from it."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        subprocess.run(["git", *words], cwd=repository, check=True, capture_output=True)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository]
    subprocess.run(build, check=True, capture_output=True)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{repository.as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_compare_and_warns_where_there_is_no_vllm(sources, source, tiny_model, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # This environment's packages, less vLLM, stand for those that a user already has.
    (theirs := tmp_path / "theirs").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in ("vllm", "quantcheck")):
            (theirs / entry.name).symlink_to(entry)
    (next(venv.glob("lib/*/site-packages")) / "theirs.pth").write_text(str(theirs))
    install = [
        PIP,
        "--python",
        venv / "bin/python",
        "install",
        "--no-index",
        "--no-build-isolation",
    ]
    said = subprocess.run([*install, sources[source]], capture_output=True, text=True, cwd=tmp_path)
    assert "Installing collected packages: quantcheck\n" in said.stdout, said.stdout + said.stderr

    words = ["compare", tiny_model(), tiny_model(), "--preset", "quick", "--max-new-tokens", "2"]
    done = subprocess.run([venv / "bin/quantcheck", *words, "--json", "report.json"], cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["verdict"], report["run"]["engine"]) == (
        0,
        "warn",
        "transformers",
    )
    assert [finding["code"] for finding in report["findings"]] == ["vllm-untested"]


def test_it_sets_no_upper_bound_and_asks_for_vllm_only_as_an_extra(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        lines = (
            wheel.read(f"quantcheck-{version('quantcheck')}.dist-info/METADATA")
            .decode()
            .splitlines()
        )
    needs = [Requirement(it.partition(": ")[2]) for it in lines if it.startswith("Requires-Dist")]
    assert {bound.operator for need in needs for bound in need.specifier} == {">="}
    assert [need.name for need in needs if need.marker] == ["vllm"]


def test_importing_loads_nothing_heavy():
    heavy = "[name for name in ('torch', 'vllm', 'transformers', {}) if name in sys.modules]"
    code = (
        f"import sys, quantcheck; assert not {heavy.format(repr('pydantic'))}\n"
        f"[getattr(quantcheck, name) for name in quantcheck.__all__]; assert not {heavy.format('')}"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
