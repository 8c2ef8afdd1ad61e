"""Which rerun the judge asks for, and what it concludes from one."""

from dataclasses import replace

import pytest

from quantcheck._checks.compiled.records import CompiledRuns
from quantcheck._checks.decode.records import DecodeRecord
from quantcheck._checks.evidence import Rerun
from quantcheck._judge.reruns import next_rerun
from quantcheck._options.flags import EngineFlags
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import Crash, skipped
from tests.judge.saved import INT8, cause, judged, multiply_kl, with_lint
from zoo.command import codes, defects, finding
from zoo.frozen import thawed

OVERFLOW, CACHE = "float16 overflow, in w4a16", "cache scales of 0.001, in w8a16"
FLAGS = EngineFlags(extra=("--odd-kernel",))
WITHOUT = Rerun("flags", EngineFlags())
CRASH = Crash(kind="crash", stage="loading", error="KeyError: x", log="run.log")


def under_a_flag(factor, *reruns):
    evidence = thawed(INT8)
    multiply_kl(evidence.measured, factor)
    evidence.measured.of(DecodeRecord).runs[0].kl_prefill = (
        evidence.measured.of(DecodeRecord).runs[0].kl
    )
    return replace(evidence, flags=FLAGS, reruns=tuple((WITHOUT, rerun) for rerun in reruns))


@pytest.mark.parametrize(
    ("name", "rerun"),
    [
        (OVERFLOW, Rerun("dtype", EngineFlags(dtype="bfloat16"))),
        (CACHE, Rerun("kv-cache", EngineFlags(kv_cache_dtype="bfloat16"))),
    ],
)
def test_a_suspect_is_tried_once(name, rerun):
    evidence = thawed(name)
    assert next_rerun(replace(evidence, reruns=()), Gate()) == rerun
    assert next_rerun(evidence, Gate()) is None


@pytest.mark.parametrize("name", [INT8, "scale x10, in w8a16"])
def test_nothing_is_tried_for_a_healthy_model_or_a_fault_in_the_files(name):
    assert next_rerun(replace(thawed(name), flags=FLAGS), Gate()) is None


def test_the_default_budget_is_worth_a_rerun_and_the_users_is_not():
    assert next_rerun(under_a_flag(100), Gate()) == WITHOUT
    assert next_rerun(under_a_flag(100), Gate(max_kl=0.01)) is None


def test_a_flag_is_blamed_if_the_loss_goes_with_it():
    report = judged(under_a_flag(100, thawed(INT8).measured))
    (defect,) = defects(report)
    assert (defect["code"], defect["evidence"]) == (
        "flag-corrupts",
        {"verified": True, "blame": "flags"},
    )
    assert defect["fix"].startswith("Serve without --odd-kernel.")
    assert cause(report, finding(report, "kl-over-budget")) == "flag-corrupts"
    assert "loss-sources" not in codes(report)


def test_a_model_that_only_crosses_its_budget_blames_no_flag():
    at_budget = 0.25 / judged(INT8)["logits"]["kl_answers"]
    rerun = multiply_kl(thawed(INT8).measured, 0.95 * at_budget)
    report = judged(under_a_flag(1.05 * at_budget, rerun))
    assert (report["verdict"], defects(report)) == ("fail", [])


def test_a_rerun_that_crashed_or_measured_less_verifies_nothing():
    partial = thawed(INT8).measured
    partial.checks["layers"] = skipped("it could not")
    for rerun in (CRASH, partial):
        assert defects(judged(under_a_flag(100, rerun))) == []


def test_overflow_is_verified_only_by_a_finite_rerun():
    evidence = thawed(OVERFLOW)
    assert finding(judged(evidence), "fp16-overflow")["evidence"]["verified"]
    still_nan = replace(evidence, reruns=((evidence.reruns[0][0], evidence.measured),))
    assert "verified" not in finding(judged(still_nan), "fp16-overflow")["evidence"]


def test_a_crash_is_down_to_the_flags_only_if_it_runs_without_them():
    crashed = replace(thawed(INT8), flags=FLAGS, measured=CRASH)
    assert next_rerun(crashed, Gate()) == WITHOUT
    for rerun, blame in ((thawed(INT8).measured, "flags"), (CRASH, "unknown")):
        report = judged(replace(crashed, reruns=((WITHOUT, rerun),)))
        assert finding(report, "engine-crash")["evidence"]["blame"] == blame


UNEXPLAINED = CRASH.model_copy(update={"kind": "unexplained", "error": "RuntimeError: odd"})


def test_a_crash_that_nothing_explains_is_inconclusive_even_if_it_runs_without_the_flags():
    crashed = replace(thawed(INT8), flags=FLAGS, measured=UNEXPLAINED)
    assert next_rerun(crashed, Gate()) == WITHOUT
    report = judged(replace(crashed, reruns=((WITHOUT, thawed(INT8).measured),)))
    assert (report["verdict"], report["exit_code"], report["findings"]) == ("inconclusive", 2, [])
    reason = next(check["reason"] for check in report["checks"] if check["name"] == "logits")
    assert "RuntimeError: odd" in reason
    assert "It runs without --" in reason


def test_a_crash_that_lint_predicted_fails_whatever_its_error_says():
    crashed = replace(thawed(INT8), measured=UNEXPLAINED)
    report = judged(with_lint(crashed, "wrong-tensor", effect="crash"), allow=["wrong-tensor"])
    assert report["verdict"] == "fail"
    assert "Lint explains it as wrong-tensor" in finding(report, "engine-crash")["message"]


def test_a_crash_that_nothing_explains_when_compiled_is_inconclusive():
    report = judged(thawed(INT8).having(CompiledRuns(quantized=UNEXPLAINED)))
    (check,) = (check for check in report["checks"] if check["status"] == "skipped")
    assert (report["verdict"], check["name"]) == ("inconclusive", "compiled")
    assert "It runs with --enforce-eager" in check["reason"]


def test_running_out_of_memory_is_inconclusive_and_not_tried_again():
    evidence = replace(
        thawed(INT8), flags=FLAGS, measured=CRASH.model_copy(update={"kind": "out-of-memory"})
    )
    assert (judged(evidence)["verdict"], next_rerun(evidence, Gate())) == ("inconclusive", None)


def test_a_crash_when_compiled_advises_eager_mode():
    crash = finding(judged(thawed(INT8).having(CompiledRuns(quantized=CRASH))), "engine-crash")
    assert (crash["evidence"]["blame"], "--enforce-eager" in crash["fix"]) == ("engine", True)
