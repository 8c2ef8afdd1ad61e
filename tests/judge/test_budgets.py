import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._judge.budgets import budget_problems
from quantcheck._options.gate import Gate
from quantcheck._schema.report import Logits, Slice

LIMITS = {"max_kl_p99": 0.5, "min_top1": 0.9, "max_perplexity_ratio": 1.25}
CODES = ["kl-p99-over-budget", "top1-under-budget", "perplexity-over-budget"]


def broken(found, **limits):
    return budget_problems(found, Gate(max_kl=1, **limits), 8)[found.kl_mean is None :]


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
    problems = broken(logits(**figures), **LIMITS)
    assert [problem.code for problem in problems] == codes
    assert all(
        problem.severity == "fail" and problem.evidence["users_budget"] for problem in problems
    )
    assert broken(logits(**figures), **dict.fromkeys(LIMITS)) == []


@given(st.floats(0.501, 50), st.floats(0, 0.899), st.floats(10.01, 1e30))
def test_the_printed_value_passes_and_is_close(p99, top1, perplexity):
    found = logits(p99, top1, perplexity)
    printed = [float(problem.fix.split()[-1].rstrip(".")) for problem in broken(found, **LIMITS)]
    assert broken(found, **dict(zip(LIMITS, printed, strict=True))) == []
    assert printed == pytest.approx([p99, top1, perplexity / 8], rel=0.1)


@pytest.mark.parametrize("gate", [Gate(), Gate(max_kl=0.1)])
def test_text_does_not_dilute_the_kl_of_images(gate):
    def problems(on_images):
        rows = [Slice(name="chat", tokens=990, kl_mean=0.01)]
        rows.append(Slice(name="image", tokens=10, kl_mean=on_images))
        mean = 0.0099 + on_images / 100
        figures = {"tokens": 1000, "kl_answers": mean, "by_kind": rows}
        found = logits(kl=mean).model_copy(update=figures)
        return budget_problems(found, gate, 8)

    assert problems(0.02) == []
    (problem,) = problems(0.9)
    assert (problem.code, problem.severity) == ("kl-over-budget", "fail")
    assert "images is 0.9" in problem.message
    assert problem.evidence["would_pass"] == 0.9
