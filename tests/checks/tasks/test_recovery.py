"""Recovery's statistics, and the gate on them."""

import math
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checks.tasks.metrics import recovery_row
from quantcheck._checks.tasks.records import TaskScores
from tests.judge.saved import INT8, judged
from zoo.command import codes, finding, statuses
from zoo.frozen import thawed


def row(reference, quantized, aggregate=fmean, higher_is_better=True, chance=0.0, name="task"):
    scores = (
        SimpleNamespace(
            value=aggregate(items),
            items=items,
            aggregate=aggregate,
            higher_is_better=higher_is_better,
            chance=chance,
        )
        for items in (reference, quantized)
    )
    return recovery_row(name, "acc", *scores)


def counted(both, lost, gained, neither, **keywords):
    reference = [1] * (both + lost) + [0] * (gained + neither)
    return row(reference, [1] * both + [0] * lost + [1] * gained + [0] * neither, **keywords)


def with_tasks(*rows, **gate):
    return judged(thawed(INT8).having(TaskScores(rows=list(rows))), **gate)


@given(st.integers(1, 200), st.integers(0, 200), st.integers(0, 200), st.integers(0, 200))
def test_the_interval_holds_the_estimate_and_is_never_a_point(both, lost, gained, neither):
    found = counted(both, lost, gained, neither)
    assert (found.lost, found.gained) == (lost, gained)
    assert found.recovery == pytest.approx((both + gained) / (both + lost))
    assert 0 < found.recovery_interval[0] < found.recovery < found.recovery_interval[1]


@pytest.mark.parametrize("items", [30, 500])
def test_the_interval_covers_the_true_recovery_95_times_in_100(items):
    shares = [0.55, 0.08, 0.04, 0.33]
    draws = np.random.default_rng(0).multinomial(items, shares, 400).tolist()
    intervals = [counted(*draw).recovery_interval for draw in draws]
    assert fmean(low < 0.59 / 0.63 < high for low, high in intervals) > 0.93


def test_a_higher_perplexity_is_a_lower_recovery_and_its_items_are_lost():
    def perplexity(logprobs):
        return math.exp(-fmean(logprobs))

    logprobs = (-np.random.default_rng(0).exponential(size=50)).tolist()
    found = row(logprobs, [1.5 * one for one in logprobs], perplexity, higher_is_better=False)
    assert (found.lost, found.gained) == (50, 0)
    assert found.recovery_interval[0] < found.recovery < found.recovery_interval[1] < 1
    assert found.p_worse < 1e-3


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((40, 6, 1, 53), "pass"),
        ((7000, 300, 100, 2600), "warn"),
        ((90000, 500, 100, 9400), "pass"),
        ((30, 40, 2, 28), "fail"),
    ],
    ids=["by chance", "significant", "significant and slight", "grave"],
)
def test_a_regression_needs_significance(counts, verdict):
    report = with_tasks(counted(*counts))
    assert report["verdict"] == verdict
    assert ("task-regression" in codes(report)) == (verdict != "pass")


def test_significance_is_across_all_of_the_tasks():
    marginal, level = counted(40, 8, 0, 52), counted(40, 2, 2, 56, name="other")
    assert with_tasks(marginal)["verdict"] == "warn"
    assert with_tasks(marginal, *[level] * 5)["verdict"] == "pass"


def test_min_recovery_judges_the_estimate_and_notes_an_interval_that_spans_it():
    few, many = counted(40, 6, 1, 53), counted(7000, 300, 100, 2600)
    report = with_tasks(few, min_recovery=0.95)
    assert finding(report, "recovery-under-budget")["evidence"]["value"] == pytest.approx(41 / 46)
    assert (report["verdict"], finding(report, "recovery-uncertain")["severity"]) == (
        "fail",
        "info",
    )
    assert with_tasks(few, min_recovery=0.85)["verdict"] == "pass"
    sure = with_tasks(many, min_recovery=0.95)
    assert (sure["verdict"], "recovery-uncertain" in codes(sure)) == ("pass", False)


def test_min_recovery_is_not_met_by_no_task_or_by_one_at_chance():
    assert judged(INT8, min_recovery=0.5)["verdict"] == "inconclusive"
    guessed = counted(26, 0, 0, 74, chance=0.25)
    assert statuses(with_tasks(guessed))["tasks"] == "skipped"
    assert with_tasks(guessed, min_recovery=0.5, allow=["tasks"])["verdict"] == "inconclusive"
