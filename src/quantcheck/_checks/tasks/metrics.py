"""Recovery, with its interval and its significance, from two models' results on the same items."""

import math
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from quantcheck import _thresholds as thresholds
from quantcheck._metrics.statistics import sign_test
from quantcheck._schema.report import Task

if TYPE_CHECKING:
    from quantcheck._tasks.suite import Score

_Z_95, _RESAMPLES = 1.96, 200


def recovery_row(name: str, metric: str, reference: "Score", quantized: "Score") -> Task:
    """Compare one metric. Where lower is better, recovery is the reference's value over QUANT's."""
    sign = 1 if reference.higher_is_better else -1
    recovery = _ratio(reference.value, quantized.value, sign)
    pairs = list(zip(reference.items, quantized.items, strict=True))
    lost = gained = None
    if all(isinstance(item, Real | np.bool_) for pair in pairs for item in pair):
        lost, gained = _changes(reference, pairs)
    is_binary = sign == 1 and lost is not None and set().union(*pairs) <= {0, 1}
    if is_binary:
        right = int(sum(reference.items)), int(sum(quantized.items))
        interval = _paired_proportions(*right, (lost or 0) + (gained or 0), recovery)
        p_worse = sign_test(lost or 0, gained or 0)
        p_by_chance = float(special.bdtrc(right[0] - 1, len(pairs), reference.chance))
        at_chance = not right[0] or p_by_chance > thresholds.SIGNIFICANCE
    else:
        spread = _bootstrap_spread(reference, quantized, sign)
        interval = recovery - _Z_95 * spread, recovery + _Z_95 * spread
        p_worse = float(special.ndtr((recovery - 1) / spread) if spread else recovery >= 1)
        at_chance = not reference.value > 0
    return Task(
        name=name,
        metric=metric,
        items=len(pairs),
        reference=reference.value,
        quantized=quantized.value,
        recovery=recovery,
        recovery_interval=interval,
        lost=lost,
        gained=gained,
        p_worse=p_worse,
        at_chance=at_chance,
    )


def _ratio(reference: float, quantized: float, sign: int) -> float:
    above, below = (quantized, reference)[::sign]
    return above / below if below else 1.0 if above == below else math.nan


def _changes(reference: "Score", pairs: list[tuple[Any, Any]]) -> tuple[int, int]:
    """Count the items that got worse and better. Perplexity's items are logprobs, which run up."""
    sign = 1 if reference.higher_is_better else -1
    with np.errstate(all="ignore"):
        gains = [
            sign * (_value(reference, [after]) - _value(reference, [before]))
            if after != before
            else 0
            for before, after in pairs
        ]
    return sum(not gain >= 0 for gain in gains), sum(gain > 0 for gain in gains)


def _paired_proportions(
    reference: int, quantized: int, discordant: int, recovery: float
) -> tuple[float, float]:
    """Bonett and Price's adjusted Wald interval for a ratio of paired proportions."""
    margin = math.exp(_Z_95 * math.sqrt((discordant + 2) / ((reference + 1) * (quantized + 1))))
    # A group's value may weigh its tasks otherwise than by their items.
    centre = recovery if quantized else 1 / (reference + 1)
    return recovery / margin, centre * margin


def _bootstrap_spread(reference: "Score", quantized: "Score", sign: int) -> float:
    """The standard deviation of recovery over paired resamples of the items."""
    generator, count, ratios = np.random.default_rng(0), len(reference.items), []
    for _ in range(_RESAMPLES):
        chosen = generator.integers(count, size=count).tolist()
        before, after = (
            _value(one, [one.items[i] for i in chosen]) for one in (reference, quantized)
        )
        ratios.append(_ratio(before, after, sign))
    finite = [ratio for ratio in ratios if math.isfinite(ratio)]
    return float(np.std(finite)) if len(finite) > 1 and count > 1 else math.nan


def _value(score: "Score", items: list[Any]) -> float:
    try:
        return float(score.aggregate(items))
    except ArithmeticError:
        return math.nan
