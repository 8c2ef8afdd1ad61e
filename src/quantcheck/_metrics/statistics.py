"""Confidence intervals and significance tests."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special


def mean(values: Sequence[float]) -> float:
    """The mean, or NaN if there are no values."""
    with np.errstate(invalid="ignore", over="ignore"):
        return float(np.mean(values)) if len(values) else math.nan


def mean_interval(groups: Sequence[Sequence[float]]) -> tuple[float, float]:
    """A 95% interval for the mean of non-negative values that come in groups.

    Tokens of one prompt are not independent, so the prompt is the unit: this is the ratio
    estimator's standard error, with Student's t for the number of prompts.
    """
    groups = [group for group in groups if len(group)]
    centre, margin = mean_and_margin(list(map(mean, groups)), list(map(len, groups)))
    return float(np.maximum(0.0, centre - margin)), centre + margin


def mean_and_margin(means: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """The mean of all the groups' values, and the half-width of its 95% interval."""
    if len(means) < 2:
        return mean(means), math.nan
    with np.errstate(invalid="ignore", over="ignore"):
        centre = np.average(means, weights=counts)
        residuals = np.subtract(means, centre) * counts
        error = np.std(residuals, ddof=1) / np.mean(counts) / math.sqrt(len(means))
        return float(centre), float(special.stdtrit(len(means) - 1, 0.975) * error)


def sign_test(worse: int, better: int) -> float:
    """The p-value of this many worse cases or more, if worse and better were equally likely."""
    return float(special.bdtrc(worse - 1, worse + better, 0.5)) if worse else 1.0


def rate_test(events: int, trials: int, control_events: int, control_trials: int) -> float:
    """The one-sided p-value of Fisher's exact test that a rate is above its control's."""
    total = events + control_events
    counts = np.arange(max(0, total - control_trials), min(total, trials) + 1)
    weights = _log_choose(trials, counts) + _log_choose(control_trials, total - counts)
    return float(special.softmax(weights)[counts >= events].sum())


def rate_bound(events: int, trials: int) -> float:
    """The one-sided 95% Clopper-Pearson upper bound on a rate."""
    return float(special.betaincinv(events + 1, trials - events, 0.95)) if events < trials else 1.0


def t_test(differences: Sequence[float]) -> float:
    """The one-sided p-value of Student's test that paired differences have a mean above 0."""
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.std(differences, ddof=1) / math.sqrt(len(differences))
        if error == 0:
            return float(differences[0] <= 0)
        return float(special.stdtr(len(differences) - 1, -np.mean(differences) / error))


def signed_rank_test(differences: Sequence[float]) -> float:
    """The one-sided p-value of Wilcoxon's test that paired differences lie above 0."""
    from scipy.stats import wilcoxon  # Slow to import, and only a baseline needs it.

    changed = [difference for difference in differences if difference]
    return float(wilcoxon(changed, alternative="greater").pvalue) if changed else 1.0


def _log_choose(count: int, chosen: NDArray[np.int64]) -> NDArray[np.float64]:
    """The log of a binomial coefficient, less a term that depends on `count` alone."""
    return -special.gammaln(chosen + 1) - special.gammaln(count - chosen + 1)
