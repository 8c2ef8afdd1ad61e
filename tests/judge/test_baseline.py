import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck import _thresholds as thresholds
from quantcheck._judge.baseline import regression_problems, require_comparable
from quantcheck._metrics.statistics import signed_rank_test
from quantcheck._options.presets import preset_named
from quantcheck._prompts.sources import load_prompts
from quantcheck._schema.report import Logits, Model, PromptSummary, Results, Run

QUICK = preset_named("quick")
PROMPTS = load_prompts([f"Question {n}" for n in range(80)], QUICK)
REFERENCE = Model(source="org/model", files={"model.safetensors": "aa", "config.json": "bb"})
KL = [0.01 * n for n in range(1, 15)]


def scored(kl):
    return [
        PromptSummary(kind="chat", text="", tokens=40, kl_mean=value, digest=prompt.digest)
        for prompt, value in zip(PROMPTS[: len(kl)], kl, strict=True)
    ]


def baseline(kl=KL, **changes):
    run = Run(
        quantcheck="0",
        created="",
        reference=REFERENCE,
        quantized=Model(source="last"),
        engine="vllm",
        prompts={"max_new_tokens": QUICK.max_new_tokens},
    )
    figures = ("kl_p99", "top1_agreement", "perplexity_reference", "perplexity_quantized")
    logits = Logits(tokens=1, kl_mean=float(np.mean(kl)), **dict.fromkeys(figures, 1))
    results = Results(command="compare", verdict="pass", run=run, logits=logits, prompts=scored(kl))
    return results.model_copy(update=changes)


def severities(before, after):
    return [problem.severity for problem in regression_problems(baseline(before), baseline(after))]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (KL, KL, []),
        (KL, [1.3 * kl for kl in KL], ["fail"]),
        (KL, [1.05 * kl for kl in KL], []),
        (KL, [0.3 * kl for kl in KL], []),
        ([0.0] * 14, [0.001] * 14, []),
        ([0.0] * 14, KL, ["fail"]),
        (KL, [*KL[:-1], 0.3], []),
        (KL, [*KL[:-1], 3.0], ["warn"]),
        ([*KL, 50.0], [*(1.5 * kl for kl in KL), 50.0], ["fail"]),
        (KL, [*KL[:-1], math.nan], ["fail"]),
        (KL, KL[:3], ["fail"]),
        (KL, [], ["warn"]),
    ],
)
def test_a_rise_fails_when_it_is_significant_and_material(before, after, expected):
    assert severities(before, after) == expected


def test_the_fewest_prompts_allowed_are_the_fewest_that_can_be_significant():
    least = thresholds.LEAST_PAIRED_PROMPTS
    assert severities(KL[:least], [2 * kl for kl in KL[:least]]) == ["fail"]
    assert signed_rank_test(KL[: least - 1]) > thresholds.REGRESSION_SIGNIFICANCE


@settings(max_examples=20)
@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 5)), min_size=14, max_size=30), st.data())
def test_order_and_repeats_change_nothing(pairs, data):
    before, after = zip(*pairs, strict=True)
    shuffled = data.draw(st.permutations(scored(after) * 2))
    problems = regression_problems(
        baseline(before), baseline(before).model_copy(update={"prompts": shuffled})
    )
    assert [problem.severity for problem in problems] == severities(before, after)


def simulated(count, rise, runs):
    """Two quantizations of one model: prompts differ widely, and each run strays by 30%."""
    random, found = np.random.default_rng(0), []
    for _ in range(runs):
        typical = random.lognormal(math.log(0.1), 0.8, count)
        before, after = typical * random.lognormal(0, 0.3, (2, count))
        found += severities(before, rise * after)
    return found.count("fail") / runs, found.count("warn") / runs


@pytest.mark.parametrize("count", [14, 37])
def test_equally_good_releases_raise_an_alarm_about_once_in_a_hundred(count):
    fails, warns = simulated(count, 1.0, runs=600)
    assert fails <= 0.02
    assert warns <= 0.005


@pytest.mark.parametrize(("count", "rise"), [(14, 2.0), (37, 1.5)])
def test_a_real_regression_is_caught(count, rise):
    assert simulated(count, rise, runs=100)[0] >= 0.95


def test_the_reference_may_move_and_some_prompts_may_change():
    moved = Model(source="/models/copy", files={"model.safetensors": "aa"})
    assert (
        require_comparable(baseline(), moved, {prompt.digest for prompt in PROMPTS[4:20]}, 40)
        is None
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"baseline": baseline(command="smoke")}, "from `smoke`"),
        ({"baseline": baseline(logits=None)}, "measured no KL"),
        ({"baseline": baseline([math.nan] * 14)}, "not finite"),
        ({"baseline": baseline(prompts=[PromptSummary(kind="chat", text="", tokens=3)])}, "digest"),
        ({"reference": Model(source="org/model", files={"model.safetensors": "c"})}, "weights"),
        ({"prompts": PROMPTS[:3] * 4}, "3 different prompts"),
        ({"prompts": PROMPTS[10:20]}, "has 4 of these 10 prompts, and 7 are needed"),
        ({"prompts": PROMPTS[:40]}, "has 14 of these 40 prompts, and 20 are needed"),
        ({"answer_length": 8}, "up to 40 tokens, and these have 8"),
    ],
)
def test_a_baseline_that_could_show_nothing_is_refused(changes, message):
    given = {"baseline": baseline(), "reference": REFERENCE, "prompts": PROMPTS[:14]}
    given |= {"answer_length": QUICK.max_new_tokens} | changes
    given["digests"] = {prompt.digest for prompt in given.pop("prompts")}
    with pytest.raises(QuantcheckError, match=message):
        require_comparable(**given)
