import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._diagnosis.budgets import budget_findings
from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.rules import Diagnosis
from quantcheck._schema.report import Logits

LIMITS = {"max_kl_p99": 0.5, "min_top1": 0.9, "max_perplexity_ratio": 1.25}
CODES = ["kl-p99-over-budget", "top1-under-budget", "perplexity-over-budget"]


def logits(p99=0.5, top1=0.9, perplexity=10.0, kl=0.1):
    return Logits(
        tokens=100,
        kl_mean=kl,
        kl_p99=p99,
        top1_agreement=top1,
        perplexity_reference=8.0,
        perplexity_quantized=perplexity,
    )


@pytest.mark.parametrize(
    ("figures", "codes"),
    [
        ({}, []),
        ({"p99": 0.51}, CODES[:1]),
        ({"top1": 0.89}, CODES[1:2]),
        ({"perplexity": 10.1}, CODES[2:]),
        ({"kl": math.nan, "p99": math.nan, "top1": 1, "perplexity": math.inf}, CODES),
    ],
)
def test_a_figure_past_its_budget_or_not_finite_fails(figures, codes):
    drafts = budget_findings(logits(**figures), **LIMITS)
    assert [draft.code for draft in drafts] == codes
    assert all(it.severity == "fail" and it.evidence["users_budget"] for it in drafts)
    assert budget_findings(logits(**figures), **dict.fromkeys(LIMITS)) == []


@given(st.floats(0.501, 50), st.floats(0, 0.899), st.floats(10.01, 1e30))
def test_the_printed_value_passes_and_is_close(p99, top1, perplexity):
    found = logits(p99, top1, perplexity)
    printed = [float(it.fix.split()[-1].rstrip(".")) for it in budget_findings(found, **LIMITS)]
    assert budget_findings(found, **dict(zip(LIMITS, printed, strict=True))) == []
    assert printed == pytest.approx([p99, top1, perplexity / 8], rel=0.1)


def test_a_broken_budget_hangs_under_the_defect_that_could_break_it():
    tokenizer = Draft("prompt-drift", "fail", "", "Copy it.", blame="config")
    layer = Draft("layer-diverges", "fail", "", "Export again.", ["3"], blame="weights")
    diagnosis = Diagnosis(None, [tokenizer, layer], {}, None, None, [], [])
    diagnosis.add_symptoms(budget_findings(logits(top1=0.2), **LIMITS))
    assert [draft.cause for draft in diagnosis.drafts] == [None, None, layer]
