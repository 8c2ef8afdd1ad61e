"""Every form of a report gives its gate with its verdict."""

import pytest

from quantcheck._commands.run_info import with_run
from quantcheck._judge.judge import judge
from quantcheck._options.gate import gate_of
from quantcheck._report.report import Report
from quantcheck._schema.report import Model
from tests.judge.saved import INT8
from zoo.frozen import thawed

GATE = {"max_kl": 0.5, "baseline": "/home/me/last.json", "allow": ["repetition", "bad-scale:<b>*"]}


def report_of(**run):
    return Report(judge(with_run(thawed(INT8), **run), gate_of(GATE)))


@pytest.mark.parametrize("form", ["terminal", "notebook", "html", "markdown", "model_card"])
def test_the_policy_its_budgets_and_its_waivers_are_named(tmp_path, form):
    report = report_of(policy="/home/me/release.toml")
    if form == "terminal":
        text = " ".join(str(report).split("\n\n")[0].split())
    elif form == "notebook":
        text = report._repr_html_().split("</header>")[0]
    else:
        getattr(report, f"save_{form}")(tmp_path / "page")
        text = (tmp_path / "page").read_text().split("</header>")[0].split("###")[0]
    glob = "&lt;b&gt;*" if form in ("notebook", "html") else "<b>*"
    for expected in ("release.toml", "--max-kl 0.5", "last.json", f"repetition, bad-scale:{glob}"):
        assert expected in text
    assert ("/home/me" in text) == (form != "model_card")


def test_the_card_serves_what_was_checked(tmp_path):
    flags = ["HF_TOKEN=***", "--dtype", "bfloat16"]
    model = Model(source="org/model@v2", revision="0" * 40, flags=flags)
    report_of(quantized=model).save_model_card(tmp_path / "card.md")
    command = "`HF_TOKEN='***' vllm serve org/model --revision v2 --dtype bfloat16`"
    assert command in (tmp_path / "card.md").read_text()
