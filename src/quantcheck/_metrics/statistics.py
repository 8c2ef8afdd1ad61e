"""Intervals and significance."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special


def mean(values: Sequence[float]) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        return float(np.mean(values)) if len(values) else math.nan


def mean_interval(groups: Sequence[Sequence[float]]) -> tuple[float, float]:
    """A 95% interval for the mean of non-negative values that come in groups.

    Tokens of one prompt are not independent, so the prompt is the unit: this is the ratio
    estimator's standard error, with Student's t for the number of prompts.
    """
    groups = [group for group in groups if len(group)]
    if len(groups) < 2:
        return math.nan, math.nan
    counts = np.array([len(group) for group in groups])
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.array([np.sum(group) for group in groups])
        centre = sums.sum() / counts.sum()
        error = np.std(sums - centre * counts, ddof=1) / counts.mean() / math.sqrt(len(groups))
        margin = special.stdtrit(len(groups) - 1, 0.975) * error
        return float(np.maximum(0.0, centre - margin)), float(centre + margin)


def sign_test(worse: int, better: int) -> float:
    """The chance of this many worse cases or more, if worse and better were equally likely."""
    return float(special.bdtrc(worse - 1, worse + better, 0.5)) if worse else 1.0


def signed_rank_test(differences: Sequence[float]) -> float:
    """Wilcoxon's chance of paired differences this far above 0, if either sign were as likely."""
    from scipy.stats import wilcoxon  # Slow to import, and only a baseline needs it.

    changed = [it for it in differences if it]
    return float(wilcoxon(changed, alternative="greater").pvalue) if changed else 1.0
