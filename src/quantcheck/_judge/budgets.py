"""Loss, held to the user's budgets or to the default one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from quantcheck import _thresholds as thresholds
from quantcheck._checks.logits.budget import LOSS_FIX, default_budget
from quantcheck._judge.rtn import cause_of_loss, rtn_problems
from quantcheck._options.gate import Gate
from quantcheck._options.option import flag
from quantcheck._prompts.rows import IMAGE
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Logits, Severity, Slice

_ON_IMAGES = "Mean KL on answers to images"


@dataclass(frozen=True, slots=True)
class _Budget:
    option: str
    code: str
    name: str
    figure: Callable[[Logits], float | None]
    # Significant digits of the value that would have passed.
    digits: int = 2
    # The figure as an amount that grows in step with KL.
    as_loss: Callable[[float], float] = float
    is_minimum: bool = False


def _worse_kl(logits: Logits) -> float | None:
    return None if logits.kl_mean is None else max(logits.kl_mean, logits.kl_decode or 0.0)


def _image_row(logits: Logits) -> Slice | None:
    return next((row for row in logits.by_kind if row.name == IMAGE), None)


def _on_images(logits: Logits) -> tuple[str, float] | None:
    """Return the name and KL of answers to images, judged alone so text can't dilute it."""
    row = _image_row(logits)
    return (_ON_IMAGES, row.kl_mean) if row and row.kl_mean is not None else None


def _top1(logits: Logits) -> float | None:
    """Return top-1 agreement, or None for NaN logits, whose argmax may agree by luck."""
    return None if logits.kl_mean is None else logits.top1_agreement


def _perplexity_ratio(logits: Logits) -> float | None:
    before, after = logits.perplexity_reference, logits.perplexity_quantized
    return after / before if before and after is not None else None


_BUDGETS = (
    _Budget("max_kl", "kl-over-budget", "Mean KL, in prefill or decoding,", _worse_kl),
    _Budget(
        "max_kl_p99",
        "kl-p99-over-budget",
        "The 99th percentile of KL",
        lambda logits: logits.kl_p99,
    ),
    _Budget(
        "min_top1",
        "top1-under-budget",
        "Top-1 agreement",
        _top1,
        3,
        lambda top1: (1 - top1) ** 2,
        True,
    ),
    _Budget(
        "max_perplexity_ratio",
        "perplexity-over-budget",
        "Perplexity over the reference's",
        _perplexity_ratio,
        4,
        lambda ratio: math.log(max(ratio, 1)),
    ),
)


def budget_problems(logits: Logits, gate: Gate, bits: int) -> list[Problem]:
    """Return a problem for each of the gate's budgets that is broken, or for the default one."""
    problems = default_problems(logits, bits) if gate.max_kl is None else []
    for budget in _BUDGETS:
        value, limit = budget.figure(logits), getattr(gate, budget.option)
        if limit is None:
            continue
        if value is None or (value < limit if budget.is_minimum else value > limit):
            whose = f"{flag(budget.option)} {limit:g}"
            problems.append(_broken(budget, logits, (budget.name, value), (whose, limit)))
        elif budget is _BUDGETS[0] and (on_images := _on_images(logits)) and on_images[1] > limit:
            problems.append(_broken(budget, logits, on_images, (f"--max-kl {limit:g}", limit)))
    return problems


def default_problems(logits: Logits, bits: int) -> list[Problem]:
    """Hold mean KL to the RTN baseline, and to the ceiling for a format of this many bits."""
    return [*rtn_problems(logits), *_ceiling_problems(logits, bits)]


def _ceiling_problems(logits: Logits, bits: int) -> list[Problem]:
    name, kl = "Mean KL", logits.kl_mean
    if kl is not None and (on_images := _on_images(logits)) and on_images[1] > kl:
        name, kl = on_images
    warn_above, fail_above = default_budget(bits, logits)
    if kl is not None and kl <= warn_above:
        return []
    severity: Severity = "warn" if kl is not None and kl <= fail_above else "fail"
    limit = warn_above if severity == "warn" else fail_above
    widths = "8 bits or more" if bits >= 8 else "fewer than 8 bits" if bits else "any width"
    whose = f"the {limit:.3g} at which formats of {widths} {severity}"
    return [_broken(_BUDGETS[0], logits, (name, kl), (whose, limit), severity)]


def _is_mean(budget: _Budget, value: float, logits: Logits) -> bool:
    """Whether a broken budget's figure is mean KL, with little added by decoding or by images."""
    return budget is _BUDGETS[0] and value <= thresholds.MATERIAL_KL_RATIO * (logits.kl_mean or 0.0)


def _broken(
    budget: _Budget,
    logits: Logits,
    figure: tuple[str, float | None],
    bound: tuple[str, float],
    by_default: Severity | None = None,
) -> Problem:
    """Return the problem for a broken budget. `figure` and `bound` are each (name, value)."""
    (name, value), (bound_name, limit), worst = figure, bound, budget.figure(logits)
    evidence = {"value": value, "budget": limit, "would_pass": None, "users_budget": not by_default}
    if budget is _BUDGETS[0]:
        evidence["kl"] = value
    if value is None or worst is None:
        message = f"{name} is not finite" + (
            "." if by_default else f", so {bound_name} can't hold."
        )
        return Problem(budget.code, message, "Find the first NaN.", evidence=evidence, excess=1.0)
    if budget is _BUDGETS[0] and (on_images := _on_images(logits)):
        worst = max(worst, on_images[1])
    rounding, side = (ROUND_FLOOR, "below") if budget.is_minimum else (ROUND_CEILING, "above")
    passing = float(Context(budget.digits, rounding).create_decimal(repr(worst)))
    # The baseline is of prefill, over all of the tokens.
    cause = cause_of_loss(logits, limit) if _is_mean(budget, value, logits) else ""
    loss, image_share = budget.as_loss(value), 1.0
    if name == _ON_IMAGES and (row := _image_row(logits)) and logits.kl_mean:
        image_share = value * row.tokens / (logits.kl_mean * logits.tokens)
    return Problem(
        budget.code,
        f"{name} is {value:.{budget.digits + 1}g}, {side} {bound_name}.{cause}",
        f"{LOSS_FIX} To accept it, pass {flag(budget.option)} {passing:g}.",
        severity=by_default or "fail",
        evidence=evidence | {"would_pass": passing},
        excess=image_share * (1 - budget.as_loss(limit) / loss) if loss else 1.0,
    )
