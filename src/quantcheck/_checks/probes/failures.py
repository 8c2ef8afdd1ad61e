"""What is wrong with one projection's outputs, if anything."""

import math
from dataclasses import dataclass

from quantcheck import _thresholds as thresholds
from quantcheck._schema.measurements import ProbeScore


@dataclass(frozen=True, slots=True)
class ProbeFailure:
    kind: str
    # Completes "It ...".
    description: str


@dataclass(frozen=True, slots=True)
class Allowance:
    """The error that a format should cost, and the most that it may."""

    expected: float
    limit: float
    rounds_activations: bool = False
    # The projection has a static activation scale, which can be too small.
    can_clip: bool = False


NON_FINITE_OUTPUT = ProbeFailure("non-finite", "outputs NaN or infinity for finite input")


def gain_tolerance(expected: float) -> float:
    """Return how far from 1 a healthy gain may be, at this expected error."""
    return thresholds.LEAST_GAIN_SHIFT + thresholds.GAIN_SHIFT_PER_SQUARED_ERROR * expected**2


def find_failure(score: ProbeScore, allowance: Allowance) -> ProbeFailure | None:
    expected, limit = allowance.expected, allowance.limit
    if not math.isfinite(score.error + score.band_error + score.real_error + score.bias_error):
        return NON_FINITE_OUTPUT
    # What is left once the gain is taken out, relative to the output.
    noise = math.sqrt(max(0.0, score.error**2 - (score.gain - 1) ** 2))
    if abs(score.gain) < thresholds.DEAD_GAIN and noise < thresholds.DEAD_GAIN:
        return ProbeFailure("dead", "outputs nothing")
    # In a narrow projection, one group that is lost takes the whole past its limit.
    if abs(score.band_gain) < thresholds.DEAD_GAIN and score.gain > thresholds.MOST_IS_THERE:
        return _bad_group(score)
    is_scaled = abs(score.gain - 1) > gain_tolerance(expected)
    if is_scaled and noise <= limit * abs(score.gain) and noise < abs(score.gain - 1) * 2:
        return ProbeFailure("gain", f"is scaled by {score.gain:.3g}")
    if is_scaled or score.error > limit:
        return ProbeFailure(
            "error",
            f"is off by {score.error:.0%} (gain {score.gain:.2f}), where its format should cost "
            f"about {expected:.1%}",
        )
    return _failure_in_part(score, allowance)


def _failure_in_part(score: ProbeScore, allowance: Allowance) -> ProbeFailure | None:
    """Find a fault in one row, one group of columns, the bias or the activation scale."""
    expected, limit = allowance.expected, allowance.limit
    part_limit = max(thresholds.LEAST_PART_LIMIT, thresholds.PART_MARGIN * limit)
    shift_limit = thresholds.PART_GAIN_SHIFT + expected
    if allowance.rounds_activations:
        shift_limit += thresholds.ACTIVATION_GAIN_SHIFT
    row_limit = max(part_limit, thresholds.ROW_MARGIN * limit)
    if score.row_error > row_limit or score.row_gain_shift > shift_limit + expected:
        return ProbeFailure(
            "row", f"has bad rows: output {score.row} is off by {score.row_error:.0%}"
        )
    if score.band_error > part_limit or abs(score.band_gain - 1) > shift_limit:
        return _bad_group(score)
    if score.bias_error > limit:
        return ProbeFailure("bias", f"has a bias that is off by {score.bias_error:.0%}")
    if allowance.can_clip and 1 - score.real_gain > thresholds.REAL_GAIN_SHIFT + expected:
        return ProbeFailure(
            "clipped", f"passes only {score.real_gain:.0%} of real inputs: they are clipped"
        )
    return None


def _bad_group(score: ProbeScore) -> ProbeFailure:
    return ProbeFailure(
        "group",
        f"has a bad group: inputs {score.band[0]} to {score.band[1] - 1} come through with "
        f"gain {score.band_gain:.2f}",
    )
