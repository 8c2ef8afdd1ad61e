"""Lint's problems beside what the engine showed."""

from dataclasses import replace

from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._judge.linted import is_certain_crash
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import Crash, skipped
from tests.judge.saved import INT8, cause, judged, probe, scale, with_lint
from zoo.command import codes, finding
from zoo.frozen import thawed

MODULE = "model.layers.7.mlp.gate_proj"


def broken():
    evidence = thawed(INT8)
    scale(probe(evidence, "7.mlp.gate_proj").score, 2)
    return evidence


def test_a_failure_in_the_files_is_the_cause_of_what_the_probe_saw_there():
    for module, expected in ((MODULE, "bad-scale"), ("model.layers.8.mlp.gate_proj", None)):
        report = judged(with_lint(broken(), "bad-scale", module))
        assert cause(report, finding(report, "layer-diverges")) == expected


def test_a_warning_from_the_files_goes_under_what_the_probe_saw_there():
    report = judged(with_lint(broken(), "bad-scale", MODULE, severity="warn"))
    assert cause(report, finding(report, "bad-scale")) == "layer-diverges"


def test_one_fault_that_both_see_is_one_finding():
    evidence = thawed(INT8)
    evidence.measured.of(GenerationRecord).reencoded_prompts = [0]
    assert codes(judged(with_lint(evidence, "prompt-drift"))).count("prompt-drift") == 1


def test_only_the_release_that_lint_judged_can_refute_a_likely_crash():
    evidence = with_lint(thawed(INT8), "unexpected-tensor", MODULE, effect="likely-crash")
    refuted = finding(judged(evidence), "unexpected-tensor")
    assert (refuted["severity"], "blame" in refuted["evidence"]) == ("warn", False)
    older = replace(evidence, linted=replace(evidence.linted, release=(0, 20)))
    assert judged(older)["verdict"] == "fail"


def test_lint_explains_a_crash_and_its_waiver_does_not_hide_it():
    crash = Crash(kind="crash", stage="loading", error="KeyError: x", log="run.log")
    evidence = with_lint(
        replace(thawed(INT8), measured=crash), "wrong-tensor", MODULE, effect="crash"
    )
    report = judged(evidence, allow=["wrong-tensor"])
    assert (report["verdict"], codes(report)) == ("fail", ["engine-crash", "wrong-tensor"])
    assert finding(report, "engine-crash")["fix"].startswith("Lint's fix.")
    assert is_certain_crash(evidence.linted, Gate(allow=("wrong-tensor:*.up_proj",)))
    assert not is_certain_crash(evidence.linted, Gate(allow=("wrong-tensor:*.gate_proj",)))


def test_what_lint_could_not_check_is_a_note_once_the_engine_has_tried_it():
    evidence = thawed(INT8)
    evidence.linted.checks["lint-tensors"] = skipped("unknown architecture")
    report = judged(evidence)
    assert report["verdict"] == "pass"
    assert "unknown architecture" in finding(report, "not-checked")["message"]
