"""The relative error that a number format should cost."""

import math

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import Numbers, Scheme


def rounding_error(numbers: Numbers, crest: float) -> float:
    """Return the relative RMS error of rounding to a number format.

    `crest` is peak over RMS among values that share a scale, where those are a row or more.
    """
    if not numbers.bits:
        return math.inf
    if numbers.bits >= 16:
        return thresholds.SIXTEEN_BIT_ERROR
    if numbers.kind == "float":
        return thresholds.FLOAT_ERROR.get(numbers.bits, thresholds.FLOAT_ERROR[4])
    if numbers.group and numbers.group <= thresholds.WIDEST_GROUP:
        # The expected peak of that many Gaussian values.
        crest = math.sqrt(2 * math.log(max(numbers.group, 2)))
    step = 2 * crest / (2.0**numbers.bits - 1)
    return min(1.0, step / math.sqrt(12))


def expected_error(
    scheme: Scheme, input_crest: float = thresholds.PROBE_CREST, amplification: float = 1.0
) -> float:
    """Return the relative error that a scheme should cost in a projection's output.

    `amplification` is how much these inputs magnify rounding, against white noise (see `Probe`).
    """
    weights = rounding_error(scheme.weights, thresholds.ROW_CREST)
    on_white_noise = math.hypot(weights, rounding_error(scheme.activations, input_crest))
    return on_white_noise * min(max(1.0, amplification), thresholds.MOST_AMPLIFICATION)


def probe_limit(scheme: Scheme, expected: float) -> float:
    """Return the largest probe error that is healthy for a scheme with this expected error."""
    least = (
        thresholds.UNQUANTIZED_PROBE_LIMIT if scheme.bits >= 16 else thresholds.LEAST_PROBE_LIMIT
    )
    return max(least, thresholds.PROBE_MARGIN * expected)
