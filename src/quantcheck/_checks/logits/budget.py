"""The KL that a format may cost by default."""

import re

from quantcheck import _thresholds as thresholds
from quantcheck._schema.report import Logits

LOSS_FIX = "Use more bits or a smaller group, calibrate, or keep the costliest layers in 16 bits."


def narrowest_bits(scheme: str | None, cache_dtype: str | None) -> int:
    """The fewest bits in use, from the names that a report has. 0 for an unknown format."""
    named = re.findall(r"(?:int|fp)(\d+)", scheme or "")
    bits = min(map(int, named), default=16 if scheme == "unquantized" else 0)
    if cache_dtype in (None, "auto", "bfloat16", "float16"):
        return bits
    return min(bits, 4 if "4" in str(cache_dtype).replace("e4m3", "") else 8)


def default_budget(bits: int, logits: Logits) -> tuple[float, float]:
    """Return the mean KL above which a format of this many bits warns, and fails.

    Both are raised by the reference's own rounding, where that costs more than it usually does.
    """
    warn, fail = thresholds.KL_BUDGET_8_BIT if bits >= 8 else thresholds.KL_BUDGET_NARROWER
    floor = logits.kl_floor if logits.kl_floor and logits.kl_floor > thresholds.KL_NOISE else 0.0
    return warn + floor, fail + floor


def rtn_limit(kl_rtn: float, floor: float | None, ratio: float) -> float:
    """Return the KL from which a model is clearly over this ratio to its RTN baseline."""
    return max(ratio * kl_rtn + (floor or 0.0), thresholds.KL_NOISE)
