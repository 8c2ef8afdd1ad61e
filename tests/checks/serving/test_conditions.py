"""The rule for a server against itself, on written figures."""

import math

import pytest

from quantcheck._checks.serving.rules.conditions import condition_problems
from quantcheck._schema.measurements import Answer
from quantcheck._schema.served import Contrast

NAMES = ("prefix-cache", "later-turn", "load", "decode", "long-prompt")


def answer(text="The sea is wide."):
    return Answer(prompt=0, sampled=False, token_ids=[1], text=text, stopped=True, surprisal=1)


def found(usual=0.0, text=None, **kl):
    def contrasts(name):
        values = kl.get(name.replace("-", "_"), [usual] * 4)
        tested = answer(text) if text and name.replace("-", "_") in kl else answer()
        return [Contrast(plain=answer(), tested=tested, kl=[value]) for value in values]

    problems = condition_problems({name: contrasts(name) for name in NAMES})
    return [(problem.code.removesuffix("-diverges"), problem.severity) for problem in problems]


@pytest.mark.parametrize("usual", [0.0, 0.002, 0.3])
def test_rounding_that_every_condition_shares_is_no_fault(usual):
    assert found(usual) == []


def test_one_wild_token_is_no_fault_unless_its_text_is_garbage():
    assert found(0.001, load=[0, 0, 0, 4]) == []
    assert found(0.001, "!!!!!!!!", load=[0, 0, 0, 4]) == [("load", "warn")]


@pytest.mark.parametrize("kl", [2, 0.3])
def test_faults_do_not_pass_for_each_others_rounding(kl):
    both = found(prefix_cache=[3] * 4, load=[kl] * 4)
    assert both == [("prefix-cache", "fail"), ("load", "fail")]


def test_a_bad_cache_is_one_finding_though_later_turns_suffer_too():
    assert found(prefix_cache=[0.3] * 4, later_turn=[0.3] * 4) == [("prefix-cache", "fail")]


def test_nan_under_one_condition_is_a_fault():
    assert found(decode=[math.nan] * 4) == [("decode", "fail")]
