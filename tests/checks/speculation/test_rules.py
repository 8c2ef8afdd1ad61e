"""The acceptance rate of draft tokens, on saved evidence."""

from dataclasses import replace

import pytest

from quantcheck._checks.speculation.records import SpeculationRecord, SpeculativeRun
from quantcheck._schema.measurements import Measurements, Speculation
from tests.judge.saved import INT8, judged
from zoo.command import finding, skipped
from zoo.frozen import thawed

FLAGS = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}')
THEIRS = [16, 15, 17, 14, 16, 18, 15, 17, 16, 16]


def accepting(counts):
    steps = [20] * len(counts)
    return Speculation(flags=list(FLAGS), draft_tokens=1, accepted=counts, steps=steps)


def speculated(theirs, ours):
    evidence = thawed(INT8)
    evidence.manifest.speculation = theirs and accepting(theirs)
    if ours:
        run = Measurements(engine=evidence.measured.engine)
        run.of(SpeculationRecord).speculation = accepting(ours)
        evidence = evidence.having(SpeculativeRun(quantized=run))
    return judged(replace(evidence, flags=replace(evidence.flags, extra=FLAGS)))


@pytest.mark.parametrize(("fall", "verdict"), [(1, "pass"), (5, "warn"), (12, "fail")])
def test_a_fall_in_acceptance_is_judged_by_its_size(fall, verdict):
    report = speculated(THEIRS, [accepted - fall for accepted in THEIRS])
    assert report["verdict"] == verdict, report["stdout"]
    rates = {"quantized": pytest.approx(0.8 - fall / 20), "reference": pytest.approx(0.8)}
    assert report["speculation"] == {"draft_tokens": 1, **rates}
    if verdict != "pass":
        assert finding(report, "drafts-rejected")["severity"] == verdict


def test_one_answer_of_the_reference_that_loops_raises_no_alarm():
    assert speculated([20, *[2] * 9], [2] * 10)["verdict"] == "pass"


@pytest.mark.parametrize(("theirs", "ours"), [(None, THEIRS), (THEIRS, None)])
def test_without_either_side_it_is_no_pass(theirs, ours):
    report = speculated(theirs, ours)
    assert [check["name"] for check in skipped(report)] == ["speculation"]
    assert report["verdict"] == "inconclusive"
