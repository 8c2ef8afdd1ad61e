"""`quantcheck judge` and `report.judged()`."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantcheck
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._judge.judge import judge
from quantcheck._options.gate import gate_of
from quantcheck._report.report import Report
from tests.judge.saved import INT4, INT8, multiply_kl
from zoo.frozen import thawed
from zoo.store import ROOT

# From the first release, which kept only some of the gate apart from the command.
RELEASED = ROOT / "tests/report-version-1-with-budgets.json"
NAMES = [
    INT8,
    INT4,
    "scale x1.5, in w4a16",
    "cache scales of 0.001, in w8a16",
    "desc_act, in gptq-export",
]
gates = st.fixed_dictionaries(
    {},
    optional={
        "max_kl": st.sampled_from([0.01, 0.27, 100.0]),
        "min_top1": st.sampled_from([0.1, 0.99]),
        "max_perplexity_ratio": st.just(1.01),
        "strict": st.booleans(),
        "allow": st.lists(
            st.sampled_from(["layer-diverges:*", "kl-over-budget", "config-rejected"])
        ),
    },
)


def report_of(evidence, **gate):
    return Report(judge(thawed(evidence) if isinstance(evidence, str) else evidence, gate_of(gate)))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(evidence, name="report.json", **gate):
        report_of(evidence, **gate).save(name)
        return name

    return save


@settings(max_examples=25)
@given(st.sampled_from(NAMES), gates, gates)
def test_it_gives_the_report_that_the_run_would_have(name, first, second):
    again = report_of(name, **first).judged(fresh=True, config=os.devnull, **second)
    data, before = again.to_dict(), gate_of(first).values()
    assert data["run"]["original_gate"] == (None if before == again.run.gate else before)
    data["run"]["original_gate"] = None
    assert data == report_of(name, **second).to_dict()


def test_the_command_exits_with_the_new_verdict(command, saved):
    path = saved(INT4)
    assert command("judge", path)[0] == 0
    assert command("judge", path, "--strict")[0] == 1
    assert command("judge", path, "--strict", "--max-kl", "0.5")[0] == 0
    code, printed = command("judge", path, "--min-top1", "0.95", "--json", "again.json")
    assert (code, "top1-under-budget" in printed) == (1, True)
    assert quantcheck.load_report("again.json").run.command[-2:] == ["--min-top1", "0.95"]
    assert command("show", "again.json")[0] == 0


def test_the_reports_own_gate_stays_unless_it_is_replaced_or_forgotten(saved):
    report = quantcheck.load_report(saved(INT8, max_kl=0.01, allow=["repetition"]))
    kept = report.judged(allow="never-stops")
    assert (kept.verdict, kept.run.allow) == ("fail", ["repetition", "never-stops"])
    assert report.judged(max_kl=0.1).verdict == "pass"
    assert (report.judged(fresh=True).verdict, report.judged(fresh=True).run.gate) == ("pass", {})


@pytest.mark.parametrize("found", ["max-kl = 0.2", 'allow = "kl-over-budget"', "max-kl = 0.001"])
def test_a_policy_that_is_only_found_leaves_the_reports_gate(command, saved, tmp_path, found):
    path = saved(INT8, max_kl=0.01)
    (tmp_path / "quantcheck.toml").write_text(found)
    code, printed = command("judge", path, "--json", "again.json")
    run = quantcheck.load_report("again.json").run
    assert (code, run.gate, run.policy, run.original_gate) == (1, {"max_kl": 0.01}, None, None)
    assert "Not applied: quantcheck.toml, which --config did not name" in printed


@pytest.mark.parametrize(
    ("argv", "policy"),
    [
        (["--max-kl", "0.2"], None),
        (["--config", "quantcheck.toml"], "quantcheck.toml"),
        (["--fresh"], "quantcheck.toml"),
    ],
)
def test_a_changed_gate_is_reported_with_the_verdict(command, saved, tmp_path, argv, policy):
    path = saved(INT8, max_kl=0.01)
    (tmp_path / "quantcheck.toml").write_text("max-kl = 0.2")
    code, printed = command("judge", path, *argv, "--json", "again.json")
    assert code == 0
    assert "Budgets: --max-kl 0.2" in printed
    assert "Gate changed: the run had --max-kl 0.01" in printed
    again = quantcheck.load_report("again.json")
    assert (again.run.policy, again.run.unapplied_policy) == (policy, None)
    assert again.judged(max_kl=0.3).run.original_gate == {"max_kl": 0.01}
    assert again.judged(max_kl=0.01).run.original_gate is None


@pytest.mark.parametrize("budget", ["max_kl", "max_kl_p99", "min_top1", "max_perplexity_ratio"])
def test_a_budget_with_no_figure_is_no_pass(budget):
    evidence = thawed(INT8)
    evidence.measured.of(LogitsRecord).scores = []
    waivers = ["logits", "self-check", "decode", "coverage"]
    assert report_of(evidence, allow=waivers).verdict == "pass"
    held = report_of(evidence, allow=waivers, **{budget: 0.5})
    assert (held.verdict, held.checks[-1].name) == ("inconclusive", "budgets")
    assert held.judged(config=os.devnull).checks == held.checks
    assert held.judged(fresh=True, config=os.devnull, allow=waivers).verdict == "pass"


def test_a_baseline_can_be_brought_later_and_its_finding_then_stays(saved, tmp_path):
    last, worse = saved(INT8, "last.json"), thawed(INT8)
    multiply_kl(worse.measured, 1.5)
    failed = report_of(worse, max_kl=1).judged(baseline=last)
    (tmp_path / last).unlink()
    for report in (failed, failed.judged(strict=True)):
        assert [found.code for found in report.findings if found.severity == "fail"] == [
            "kl-regression"
        ]
    assert failed.judged(fresh=True, max_kl=1).verdict == "pass"


def test_waiving_a_crash_that_lint_predicted_does_not_pass_a_model_that_never_ran():
    assert report_of(NAMES[-1]).judged(allow="config-rejected").verdict == "inconclusive"


def test_a_released_report_keeps_its_budgets_and_has_not_earned_coverage(tmp_path):
    report = quantcheck.load_report(RELEASED)
    budgets = "--max-kl 0.5 --max-kl-p99 2.0 --min-top1 0.5 --max-perplexity-ratio 1.5"
    report.save_markdown(tmp_path / "report.md")
    assert f"{budgets} --strict --allow fp16-headroom" in (tmp_path / "report.md").read_text()
    assert (report.verdict, report.coverage, report.judged().verdict) == (
        "pass",
        None,
        "inconclusive",
    )
    again = report.judged(allow="coverage")
    assert (again.verdict, again.run.gate["min_top1"]) == ("pass", 0.5)
    assert quantcheck.load_report(ROOT / "tests/report-version-1.json").judged().verdict == "fail"


def test_side_by_side_says_when_the_gates_differ():
    def shown(**gate):
        return " ".join(
            repr(quantcheck.side_by_side(report_of(INT8), report_of(INT4, **gate))).split()
        )

    assert "gates differ" not in shown()
    assert "gates differ" in shown(min_top1=0.5)
    assert "has --min-top1 0.5" in shown(min_top1=0.5)
    alike = quantcheck.side_by_side(*(report_of(name, max_kl=9) for name in (INT8, INT4)))
    assert "Each was judged with --max-kl 9" in " ".join(repr(alike).split())


def test_every_rendering_has_the_coverage(tmp_path):
    report, line = report_of(INT8), "482 of 482 measured, 0 unchanged, 0 uncovered"
    for shown in (report, quantcheck.side_by_side(report, report_of(INT4))):
        shown.save_html(tmp_path / "page")
        shown.save_markdown(tmp_path / "text")
        texts = [
            str(shown),
            shown._repr_html_(),
            *(path.read_text() for path in tmp_path.iterdir()),
        ]
        assert [line in text for text in texts] == [True] * 4


@pytest.mark.parametrize(
    ("changes", "argv", "message"),
    [
        ({}, ["--json", "report.json"], "would overwrite the report"),
        ({}, ["--max-kl", "-1"], "--max-kl -1.0"),
        ({}, ["--allow", "covrage"], "Did you mean coverage?"),
        ({}, ["--", "-tp", "2"], "runs no engine"),
        ({}, ["--baseline", RELEASED], "had other weights"),
        ({"command": "smoke"}, ["--max-kl", "1"], "--max-kl needs a report from `compare`"),
        (
            {"command": "lint"},
            ["--config", "gate.toml"],
            "--max-kl, from gate.toml, needs a report",
        ),
        ({"gate": {"max_latency": 1}}, [], "--max-latency, which this release does not have"),
    ],
)
def test_what_cannot_be_judged_is_refused(command, saved, tmp_path, changes, argv, message):
    path = tmp_path / saved(INT8)
    (tmp_path / "gate.toml").write_text("max-kl = 1")
    data = json.loads(path.read_text())
    (data["run"] if "gate" in changes else data).update(changes)
    path.write_text(json.dumps(data))
    code, printed = command("judge", path, *argv)
    assert (code, message in printed) == (2, True), printed
