"""docs/walkthrough.md: its commands, in order and as written, in real vLLM.

`org/model` is a tiny Llama with the page's fault, and the server's URL is that of a `vllm serve`
on a free port. A policy file waives the findings that a model gets for being untrained.
"""

import json
import os
import re
import shlex

import pytest

from tests.pytest_plugin.project import examples
from zoo import servers, store, tiny
from zoo.command import defects, finding, skipped
from zoo.editing import Copy
from zoo.example import BROKEN_MODULE, FACTOR

pytestmark = pytest.mark.integration
PAGE = "walkthrough.md"
STEPS = ("lint", "compare", "repair", "repair to a budget", "approve", "check the server")


@pytest.fixture(scope="module")
def project(common, tmp_path_factory):
    """A folder that has the page's two models."""
    folder = tmp_path_factory.mktemp("walkthrough")
    reference, w4a16 = tiny.llama_and_w4a16(common / "llama-and-w4a16")
    Copy(reference).save(folder / "org/model")
    broken = Copy(w4a16)
    broken.multiply(BROKEN_MODULE, FACTOR)
    broken.save(folder / "out/model-w4a16")
    (folder / "quantcheck.toml").write_text(f"allow = {json.dumps(tiny.UNTRAINED)}")
    return folder


@pytest.fixture(scope="module")
def reports(project, quickly):
    """Run every command of the page. Return the reports, by their names in STEPS."""

    def run(command):
        program, *args = shlex.split(command)
        assert program == "quantcheck"
        return quickly(*args)

    *commands, check_server = examples(PAGE, "sh")
    with pytest.MonkeyPatch.context() as patch:
        # The engines' fork server imports `zoo`, which it would look for in the working folder.
        patch.setenv("PYTHONPATH", str(store.ROOT), prepend=os.pathsep)
        patch.chdir(project)
        found = [run(command) for command in commands]
        with servers.vllm(project / found[-1]["run"]["quantized"]["source"]) as url:
            found.append(run(check_server.replace("http://localhost:8000", url)))
    return dict(zip(STEPS, found, strict=True))


def rounded(text):
    """The text on one line, with each decimal figure rounded to a whole number."""
    return re.sub(r"\d+\.\d+", lambda figure: f"{float(figure[0]):.0f}", " ".join(text.split()))


@pytest.mark.parametrize("step", STEPS)
def test_only_the_broken_model_fails_and_no_check_is_skipped(reports, step):
    report, exit_code = reports[step], 1 if step in ("lint", "compare") else 0
    assert (report["exit_code"], skipped(report)) == (exit_code, []), report["stdout"]


def test_lint_names_the_broken_module(reports):
    (found,) = defects(reports["lint"])
    assert (found["code"], found["location"]["module"]) == ("weights-differ", BROKEN_MODULE)


def test_compare_prints_what_the_page_shows_with_the_cause_first(reports, project):
    report, (shown,) = reports["compare"], examples(PAGE, "text")
    for line in shown.replace(store.MODEL, "org/model").splitlines():
        assert rounded(line) in rounded(report["stdout"]), report["stdout"]
    assert defects(report) == report["findings"][:1]
    assert finding(report, "kl-over-budget")["caused_by"] == 0
    assert "↳" in report["stdout"]
    assert BROKEN_MODULE in (project / "report.html").read_text("utf-8")


def test_repair_removes_the_defect_and_warns_of_the_loss(reports):
    report = reports["repair"]
    changed = [module for change in report["repair"]["changes"] for module in change["modules"]]
    assert changed == [BROKEN_MODULE]
    assert (report["verdict"], defects(report)) == ("warn", []), report["stdout"]
    assert finding(report, "kl-over-budget")["severity"] == "warn"


def test_a_lower_budget_is_met_by_keeping_projections_in_16_bits(reports):
    report, kl_before = reports["repair to a budget"], reports["repair"]["logits"]["kl_mean"]
    assert report["logits"]["kl_mean"] <= report["run"]["max_kl"] < kl_before
    assert report["repair"]["kept"]
    assert len(report["repair"]["steps"]) > 1


def test_approval_scores_more_text_and_writes_the_card(reports, project):
    quick, standard = (reports[step]["logits"] for step in ("repair to a budget", "approve"))
    assert standard["tokens"] > quick["tokens"]
    assert "KL" in (project / "card.md").read_text("utf-8")


def test_the_server_is_held_to_the_approved_report(reports):
    report = reports["check the server"]
    assert report["run"]["gate"]["baseline"]
    assert report["logits"]["kl_mean"] == pytest.approx(
        reports["approve"]["logits"]["kl_mean"], rel=0.3
    )
