"""docs/walkthrough.md: its commands, in order and as written, in real vLLM.

`org/model` is a tiny Llama with the page's fault, and the server's URL is that of a `vllm serve`
on a free port. Nothing else is substituted.
"""

import os
import re
import shlex
from pathlib import Path

import pytest

from tests.pytest_plugin.project import examples
from zoo import servers, store, tiny
from zoo.command import defects, finding, skipped
from zoo.editing import Copy
from zoo.example import BROKEN_MODULE, FACTOR

pytestmark = pytest.mark.integration
PAGE = "walkthrough.md"


@pytest.fixture
def project(common, tmp_path, monkeypatch):
    """Work in a folder that has the page's two models."""
    reference, w4a16 = tiny.llama_and_w4a16(common / "llama-and-w4a16")
    Copy(reference).save(tmp_path / "org/model")
    broken = Copy(w4a16)
    broken.multiply(BROKEN_MODULE, FACTOR)
    broken.save(tmp_path / "out/model-w4a16")
    # The engines' fork server imports `zoo`, which it would look for in the working folder.
    monkeypatch.setenv("PYTHONPATH", str(store.ROOT), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def without_figures(text):
    """The text on one line, with each decimal figure rounded to a whole number."""
    return re.sub(r"\d+\.\d+", lambda figure: f"{float(figure[0]):.0f}", " ".join(text.split()))


def test_the_model_goes_from_failing_to_released(project, quickly):
    lint, compare, repair, repair_to_budget, approve, check_server = examples(PAGE, "sh")

    def run(command, exit_code):
        program, *args = shlex.split(command)
        assert program == "quantcheck"
        report = quickly(*args)
        assert (report["exit_code"], skipped(report)) == (exit_code, []), report["stdout"]
        return report

    assert run(lint, 0)["verdict"] == "pass"

    failing = run(compare, 1)
    (shown,) = examples(PAGE, "text")
    for line in shown.replace(store.MODEL, "org/model").splitlines():
        assert without_figures(line) in without_figures(failing["stdout"]), failing["stdout"]
    assert defects(failing) == failing["findings"][:1]
    assert finding(failing, "kl-over-budget")["caused_by"] == 0
    assert "↳" in failing["stdout"]
    assert BROKEN_MODULE in Path("report.html").read_text("utf-8")

    repaired = run(repair, 0)
    assert [change["modules"] for change in repaired["repair"]["changes"]] == [[BROKEN_MODULE]]
    assert (repaired["verdict"], defects(repaired)) == ("warn", []), repaired["stdout"]
    assert finding(repaired, "kl-over-budget")["severity"] == "warn"

    release = run(repair_to_budget, 0)
    assert release["logits"]["kl_mean"] <= release["run"]["max_kl"] < repaired["logits"]["kl_mean"]
    assert release["repair"]["kept"]
    assert len(release["repair"]["steps"]) > 1

    approved = run(approve, 0)
    assert approved["logits"]["tokens"] > release["logits"]["tokens"]
    assert Path("approved.json").exists()
    assert "KL" in Path("card.md").read_text("utf-8")

    with servers.vllm(Path(approved["run"]["quantized"]["source"]).resolve()) as url:
        served = run(check_server.replace("http://localhost:8000", url), 0)
    assert served["server"]["requests"] > 0
    assert served["run"]["gate"]["baseline"]
