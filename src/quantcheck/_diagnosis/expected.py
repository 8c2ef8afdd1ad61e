"""The relative error that a number format should cost."""

import math

from quantcheck._checkpoint.schemes import Numbers, Scheme
from quantcheck._diagnosis import thresholds

# Peak over RMS in a whole row of trained weights, whose tails are heavier than a Gaussian's.
_ROW_CREST = 5.0
# The same for probe rows, whose channels are tempered.
PROBE_CREST = 5.0
# Rounding to 3 mantissa bits, and to FP4's eight magnitudes with a scale for each small group.
_FLOAT_ERROR = {8: 0.027, 6: 0.04, 4: 0.11}
_SIXTEEN_BIT_ERROR = 0.003
_MOST_AMPLIFICATION = 4.0


def rounding_error(numbers: Numbers, crest: float) -> float:
    """`crest` is peak over RMS among values that share a scale, where those are a row or more."""
    if numbers.bits >= 16:
        return _SIXTEEN_BIT_ERROR
    if numbers.kind == "float":
        return _FLOAT_ERROR.get(numbers.bits, _FLOAT_ERROR[4])
    if numbers.group:
        # The expected peak of that many Gaussian values.
        crest = math.sqrt(2 * math.log(max(numbers.group, 2)))
    step = 2 * crest / (2.0**numbers.bits - 1)
    return min(1.0, step / math.sqrt(12))


def expected_error(
    scheme: Scheme, input_crest: float = PROBE_CREST, amplification: float = 1.0
) -> float:
    """`amplification` is Probe's: how much these inputs magnify rounding, against white noise."""
    weights = rounding_error(scheme.weights, _ROW_CREST)
    on_white_noise = math.hypot(weights, rounding_error(scheme.activations, input_crest))
    return on_white_noise * min(max(1.0, amplification), _MOST_AMPLIFICATION)


def probe_limit(scheme: Scheme, expected: float) -> float:
    least = (
        thresholds.UNQUANTIZED_PROBE_LIMIT if scheme.bits >= 16 else thresholds.LEAST_PROBE_LIMIT
    )
    return max(least, thresholds.PROBE_MARGIN * expected)
