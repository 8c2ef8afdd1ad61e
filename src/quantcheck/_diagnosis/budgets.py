"""The user's budgets for the tail of KL, top-1 agreement and perplexity."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from quantcheck._diagnosis.case import Draft
from quantcheck._diagnosis.symptoms import LOSS_FIX
from quantcheck._schema.report import Logits


@dataclass(frozen=True, slots=True)
class _Budget:
    code: str
    flag: str
    figure: str
    # Significant digits of the value that would have passed.
    digits: int
    is_least: bool = False


_P99 = _Budget("kl-p99-over-budget", "--max-kl-p99", "The 99th percentile of KL", 2)
_TOP1 = _Budget("top1-under-budget", "--min-top1", "Top-1 agreement", 3, is_least=True)
_PERPLEXITY = _Budget(
    "perplexity-over-budget", "--max-perplexity-ratio", "Perplexity over the reference's", 4
)


def budget_findings(
    logits: Logits,
    *,
    max_kl_p99: float | None = None,
    min_top1: float | None = None,
    max_perplexity_ratio: float | None = None,
) -> list[Draft]:
    before, after = logits.perplexity_reference, logits.perplexity_quantized
    ratio = after / before if before and after is not None else None
    # NaN logits still have a likeliest token, which may agree by luck.
    top1 = None if logits.kl_mean is None else logits.top1_agreement
    held = (
        (_P99, logits.kl_p99, max_kl_p99),
        (_TOP1, top1, min_top1),
        (_PERPLEXITY, ratio, max_perplexity_ratio),
    )
    return [
        _broken(budget, value, limit)
        for budget, value, limit in held
        if limit is not None and not _holds(budget, value, limit)
    ]


def _holds(budget: _Budget, value: float | None, limit: float) -> bool:
    return value is not None and (value >= limit if budget.is_least else value <= limit)


def _broken(budget: _Budget, value: float | None, limit: float) -> Draft:
    evidence = {"value": value, "budget": limit, "would_pass": None, "users_budget": True}
    if value is None:
        message = f"{budget.figure} is not finite, so {budget.flag} {limit:g} can't hold."
        return Draft(budget.code, "fail", message, "Find the first NaN.", evidence=evidence)
    rounding, side = (ROUND_FLOOR, "below") if budget.is_least else (ROUND_CEILING, "above")
    passing = float(Context(budget.digits, rounding).create_decimal(repr(value)))
    return Draft(
        budget.code,
        "fail",
        f"{budget.figure} is {value:.{budget.digits + 1}g}, {side} {budget.flag} {limit:g}.",
        f"{LOSS_FIX} To accept it, pass {budget.flag} {passing:g}.",
        evidence=evidence | {"would_pass": passing},
    )
