"""The judge, on what real vLLM measured of every checkpoint in the zoo."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checks.compiled.records import CompiledRuns
from quantcheck._checks.decode.records import DecodeRecord
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.range.records import RangeRecord
from quantcheck._checks.weights.records import Comparison
from quantcheck._judge.judge import judge
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import RAN, Record
from tests.judge.saved import INT4, INT8, cause, judged, multiply_kl
from zoo import cases, frozen
from zoo.command import finding, skipped
from zoo.frozen import thawed

VERDICTS = json.loads(frozen.VERDICTS.read_text())
TWINS = {recipe: name for name, (recipe, _) in cases.HEALTHY.items()}


RESULTS = [
    (GenerationRecord, "answers"),
    (LogitsRecord, "scores"),
    (RangeRecord, "ranges"),
    (ProbesRecord, "basis"),
    (ProbesRecord, "norms"),
    (ProbesRecord, "probes"),
    (LayersRecord, "drift"),
    (LayersRecord, "own_error"),
    (DecodeRecord, "runs"),
]


def erase(measured, kind, name):
    setattr(measured.of(kind), name, kind.model_fields[name].get_default())


@pytest.mark.parametrize("name", VERDICTS)
def test_each_case_keeps_its_verdict_place_and_codes(name):
    assert frozen.outcome(judged(name)) == VERDICTS[name]


@pytest.mark.parametrize("name", cases.HEALTHY)
def test_every_tensor_of_a_healthy_checkpoint_is_measured(name):
    coverage = judged(name)["coverage"]
    assert (coverage["measured"], coverage["uncovered"]) == (coverage["tensors"], [])


def test_judging_changes_nothing_and_gives_the_same_again():
    evidence = thawed("float16 overflow, in w4a16")
    # A record is parsed, and its defaults filled in, when it is first asked for.
    judge(thawed(INT8), Gate())
    holders = (evidence.common, evidence.measured, *(run for _, run in evidence.reruns))
    for kind in Record.__subclasses__():
        if kind.__module__.endswith(".records") and not any(
            field.is_required() for field in kind.model_fields.values()
        ):
            for holder in holders:
                holder.of(kind)
    before, first = frozen.as_json(evidence), judge(evidence, Gate())
    assert frozen.as_json(evidence) == before
    assert judge(frozen.ADAPTER.validate_json(before), Gate()) == first


@st.composite
def with_a_result_missing(draw):
    evidence = thawed(draw(st.sampled_from(list(cases.HEALTHY))))
    measured = evidence.measured
    # Where the weights were compared, each norm has been measured twice.
    spare = [(ProbesRecord, "norms")] if evidence.common.of(Comparison).is_made else []
    kind = draw(st.sampled_from(["step", "check", "data", "probe"]))
    if kind == "step":
        step = draw(st.sampled_from(["linted", "manifest", "measured", "compiled"]))
        return (
            evidence.having(CompiledRuns())
            if step == "compiled"
            else replace(evidence, **{step: None})
        )
    if kind == "check":
        checks = draw(st.sampled_from([measured.checks, evidence.linted.checks]))
        del checks[draw(st.sampled_from(sorted(checks)))]
    elif kind == "data":
        erase(measured, *draw(st.sampled_from([one for one in RESULTS if one not in spare])))
    else:
        # `lm_head` is tied to the embedding, and has no tensor of its own.
        names = [name for name in ("probes", "norms") if (ProbesRecord, name) not in spare]
        parts = getattr(measured.of(ProbesRecord), draw(st.sampled_from(names)))
        del parts[draw(st.integers(0, len(parts) - 2))]
    return evidence


@given(with_a_result_missing())
def test_with_any_one_result_missing_it_is_never_a_pass(evidence):
    assert judge(evidence, Gate()).verdict in ("inconclusive", "fail")


@pytest.mark.parametrize(("kind", "name"), RESULTS)
def test_a_pass_that_says_it_ran_and_shows_nothing_is_not_believed(kind, name):
    evidence = thawed(INT8)
    erase(evidence.measured, kind, name)
    assert evidence.measured.checks["probes"] == RAN
    assert judged(evidence)["verdict"] == "inconclusive"


def test_no_waiver_passes_a_run_that_measured_nothing():
    evidence = replace(thawed(INT8), measured=None, halted="it hung")
    names = [check["name"] for check in skipped(judged(evidence))]
    assert judged(evidence, allow=names)["verdict"] == "inconclusive"


def test_a_budget_is_under_a_defect_only_if_the_healthy_twin_meets_it():
    linked = 0
    for _, fault, recipe, _ in cases.BROKEN:
        report = judged(f"{fault}, in {recipe}")
        for budget in (found for found in report["findings"] if found["code"] == "kl-over-budget"):
            if cause(report, budget) and budget["evidence"]["kl"] and recipe in TWINS:
                linked += 1
                # The share is an estimate, and one twin is 3% over its budget.
                twin_kl = judged(TWINS[recipe])["logits"]["kl_answers"]
                assert twin_kl <= 1.05 * budget["evidence"]["budget"]
    assert linked >= 3


def test_a_small_defect_and_the_formats_own_loss_are_two_findings():
    report = judged("scale x1.5, in w4a16")
    loss = finding(report, "kl-over-budget")
    assert (loss["caused_by"], loss["location"]) == (None, None)
    assert (
        loss["evidence"]["budget"] == finding(judged(INT4), "kl-over-budget")["evidence"]["budget"]
    )
    assert 0 < finding(report, "layer-diverges")["loss_share"] < 0.4


@pytest.mark.parametrize(
    ("name", "symptom", "defect"),
    [
        ("scale x10, in w8a16", "kl-over-budget", "layer-diverges"),
        ("final norm x8, in w4a16", "entropy-collapse", "layer-diverges"),
        ("zero points +1 everywhere, in w4a16-asymmetric", "repetition", "layer-diverges"),
        ("one NaN scale, in w4a16", "empty-output", "non-finite"),
        ("float16 overflow, in w4a16", "kl-over-budget", "fp16-overflow"),
        ("cache scales of 0.001, in w8a16", "kl-over-budget", "kv-cache-corrupts"),
    ],
)
def test_a_defect_that_accounts_for_a_symptom_lends_it_its_fix(name, symptom, defect):
    report = judged(name)
    effect = finding(report, symptom)
    assert (cause(report, effect), effect["fix"]) == (defect, finding(report, defect)["fix"])


def test_a_changed_template_cannot_account_for_kl_on_the_references_tokens():
    report = judged("template changed, in w8a16", max_kl=1e-4, min_top1=1)
    assert [
        cause(report, finding(report, code)) for code in ("kl-over-budget", "top1-under-budget")
    ] == [None, None]


def test_no_default_budget_rests_on_what_the_references_own_rounding_costs():
    evidence = thawed(INT8)
    multiply_kl(evidence.measured, 15)
    assert judged(evidence)["verdict"] == "fail"
    evidence.manifest.kl_floor = 0.6
    assert judged(evidence)["verdict"] == "pass"
    assert judged(evidence, max_kl=0.3)["verdict"] == "fail"
