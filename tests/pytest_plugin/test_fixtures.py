"""The fixtures, on checks that end before an engine starts. tests/long runs them in vLLM."""

import json

import pytest

import quantcheck
from quantcheck._pytest_plugin.publishing import properties
from tests.pytest_plugin.project import examples, make_models, run_pytest, serving
from zoo.store import ROOT

pytestmark = pytest.mark.integration
HOSTILE = "odd <b>]]>\x1b[31m"
# Every real call is written down, and lasts long enough for another to overlap it.
WATCHING = """
import functools, json, pathlib, time
import quantcheck

def watched(check):
    @functools.wraps(check)
    def call(*models, **options):
        start = time.time()
        report = check(*models, **options)
        time.sleep(0.02)
        with pathlib.Path(__file__).with_name("calls.jsonl").open("a") as file:
            print(json.dumps([start, time.time(), str(models[-1])]), file=file)
        return report
    return call

quantcheck.compare = watched(quantcheck.compare)
"""
TESTS = """
import pathlib, sys
import pytest

def test_broken(quant_check):
    quant_check.compare("org/model", "out/model-w4a16").assert_ok()

def test_equal(quant_check):
    report = quant_check.compare("org/model", pathlib.Path("out/model-w4a16"), json="own.json")
    assert report.verdict == "fail"

def test_changed(quant_check):
    for _ in range(2):
        pathlib.Path("changing/model.safetensors").write_bytes(b"short")
        quant_check.compare("org/model", "changing")

def test_other_options(quant_check, monkeypatch):
    quant_check.compare("org/model", "varied", prompts=["a"])
    quant_check.compare("org/model", "varied", prompts=["a"])
    quant_check.compare("org/model", "varied", prompts=["b"])
    monkeypatch.setenv("VLLM_ANYTHING", "1")
    quant_check.compare("org/model", "varied", prompts=["b"])

def test_lint(quant_check):
    quant_check.lint("out/model-w4a16").assert_ok()

def test_healthy_server(quant_check):
    quant_check.smoke("URL/healthy", model="a", preset="quick", prompts=["Hi"]).assert_ok()

def test_inconclusive(quant_check):
    assert quant_check.smoke("URL/busy", model="a", prompts=["Hi"]).first_divergent is None

def test_inconclusive_then_skipped(quant_check):
    quant_check.smoke("URL/busy", model="a", prompts=["Hi"])
    pytest.skip()

def test_absent(quant_check):
    quant_check.compare("org/model", "./absent\\x1b[2J")

def test_hostile(quant_check):
    quant_check.compare("org/model", HOSTILE).assert_ok()

def test_no_vllm(quant_check, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    quant_check.compare("org/model", "out/model-w4a16", engine="auto")

def test_policy_in_checkpoint(quant_check):
    quant_check.lint(".")

def test_policy_that_trusts_code(quant_check):
    policy = pathlib.Path("quantcheck.toml")
    before = policy.read_text()
    policy.write_text("trust-remote-code = true")
    try:
        quant_check.lint("varied", config=policy)
        quant_check.lint("org/model")
    finally:
        policy.write_text(before)

def test_no_models(quant_report):
    pass

def test_policy(quant_check, monkeypatch, tmp_path):
    (tmp_path / "quantcheck.toml").write_text("max-kl = 7")
    here = pathlib.Path.cwd()
    monkeypatch.chdir(tmp_path)
    assert quant_check.compare(here / "org/model", here / "varied").run.max_kl == 0.25
"""


def make_project(folder, *candidates):
    make_models(folder, *candidates)
    (folder / "quantcheck.toml").write_text('engine = "transformers"\nmax-kl = 0.25\n')
    (folder / "conftest.py").write_text(WATCHING)


def calls(folder):
    return sorted(map(json.loads, (folder / "calls.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def session(folder):
    make_project(folder, "out/model-w4a16", "changing", "varied", HOSTILE)
    with serving() as url:
        return run_pytest(folder, TESTS.replace("URL", url).replace("HOSTILE", repr(HOSTILE)))


@pytest.mark.parametrize(
    ("test", "outcome", "phrases"),
    [
        ("test_broken", "failure", ["verdict is fail", "damaged-file", "Fix: "]),
        ("test_lint", "failure", ["damaged-file"]),
        ("test_healthy_server", "passed", []),
        ("test_inconclusive", "failure", ["inconclusive", "is not ready after"]),
        ("test_inconclusive_then_skipped", "failure", ["inconclusive"]),
        ("test_absent", "failure", ["There is no folder ./absent"]),
        ("test_no_vllm", "failure", ["engine='transformers'"]),
        ("test_no_models", "error", ["needs --quantcheck-ref"]),
        ("test_policy", "passed", []),
        ("test_policy_that_trusts_code", "failure", ['lint("org/model")', "name it with config="]),
        ("test_policy_in_checkpoint", "failure", ["lies inside the checkpoint"]),
    ],
)
def test_each_outcome_is_told_without_our_stack(session, test, outcome, phrases):
    case = session[1][test]
    assert case.outcome == outcome, case.message
    assert [phrase for phrase in phrases if phrase not in case.message] == [], case.message
    assert "quantcheck/_" not in case.message


def test_only_an_equal_check_of_unchanged_files_is_spared(session, folder):
    ran = [model for *_, model in calls(folder)]
    assert [ran.count(model) for model in ("out/model-w4a16", "changing", "varied")] == [1, 2, 3]
    assert session[1]["test_equal"].outcome == "passed"
    assert quantcheck.load_report(folder / "own.json").verdict == "fail"


def test_names_stay_text_in_the_terminal_and_in_junit(session):
    printed, cases = session
    assert "\x1b" not in printed
    assert cases["test_hostile"].properties["quantcheck.quantized"] == r"odd <b>]]>\x1b[31m"


def test_every_report_is_in_the_properties_and_the_summary(session):
    printed, cases = session
    assert cases["test_changed"].properties["quantcheck.2.findings"] == "damaged-file"
    gate = "Policy: quantcheck.toml · Budgets: --max-kl 0.25"
    assert f"fail  out/model-w4a16  damaged-file  (test_models.py::test_equal)  {gate}" in printed


def test_figures_are_properties():
    report = quantcheck.load_report(ROOT / "tests/report-version-1.json")
    found = dict(properties(report, 1))
    assert found["quantcheck.kl_mean"] == report.logits.kl_mean
    manual = (ROOT / "docs/pipelines.md").read_text()
    assert [name for name in found if f"`{name.partition('.')[2]}`" not in manual] == []


def test_xdist_workers_share_results_and_take_turns(tmp_path):
    candidates = ["out/a", "out/b", "out/c"]
    make_project(tmp_path, *candidates)
    # Both workers run every test.
    argv = ["-p", "xdist", "-n", "2", "--dist", "each", "--quantcheck-ref=org/model"]
    argv += [
        "--quantcheck-report-dir=reports",
        *(f"--quantcheck-quant={name}" for name in candidates),
    ]
    printed, cases = run_pytest(tmp_path, examples("pipelines.md", "python")[1], *argv)
    assert "6 failed" in printed
    for name in candidates:
        assert cases[f"test_release[{name}]"].properties["quantcheck.quantized"] == name
    starts, ends, models = zip(*calls(tmp_path), strict=True)
    assert sorted(models) == candidates
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))
    saved = sorted((tmp_path / "reports").iterdir())
    assert [path.suffix for path in saved] == [".html", ".json", ".md"] * 3
    assert [quantcheck.load_report(path).run.quantized.source for path in saved[1::3]] == candidates


def test_the_policy_holds_when_a_models_path_moves_the_rootdir_and_its_baseline_is_kept(tmp_path):
    (project := tmp_path / "project").mkdir()
    make_project(project, "../elsewhere")
    baseline = "reports/project-test_models-test_release.json"
    (project / "quantcheck.toml").write_text(f'baseline = "{baseline}"')
    argv = ["--quantcheck-ref=org/model", "--quantcheck-quant=../elsewhere"]
    argv += [f"--rootdir={tmp_path}", "--quantcheck-report-dir=reports"]
    _, cases = run_pytest(project, examples("pipelines.md", "python")[1], *argv)
    assert "would overwrite the baseline" in cases["test_release"].message
