"""The number formats whose errors a recording holds, and the parts of a model."""

import math

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import FP4, FP8, Numbers
from quantcheck._checks.expected_error import rounding_error
from quantcheck._schema import sites

ATTENTION, MLP, EXPERTS, LM_HEAD, KV_CACHE = "attention", "mlp", "experts", "lm_head", "kv_cache"
DENSE = (ATTENTION, MLP)
# What an unknown scheme, or one of under 4 bits, is compared with.
W4A16 = Numbers("int", 4, 128)
INT8 = Numbers("int", 8)

_FLOATS = (FP8, FP4, Numbers("float", 4, 32))
_INT8_VARIANTS = (INT8, Numbers("int", 8, symmetric=False), Numbers("int", 8, per_tensor=True))
WEIGHT_FORMATS = (
    *_FLOATS,
    *_INT8_VARIANTS,
    *(Numbers("int", 4, group) for group in (32, 64, 128, None)),
    *(Numbers("int", 4, group, symmetric=False) for group in (32, 128)),
)
ACTIVATION_FORMATS = (*_FLOATS, *_INT8_VARIANTS)
_ROW = 4096


def key_of(numbers: Numbers) -> str:
    """The name that a recording keeps a format's error under."""
    variants = {"asymmetric": not numbers.symmetric, "per-tensor": numbers.per_tensor}
    return " ".join([str(numbers), *(name for name, holds in variants.items() if holds)])


def error_in(numbers: Numbers, errors: dict[str, float], measured: tuple[Numbers, ...]) -> float:
    """Return a format's squared error, scaled by its step from the nearest that was measured."""
    if numbers.bits >= 16:
        return 0.0
    # A static scale serves all tokens.
    is_per_tensor = numbers.per_tensor or numbers.static

    def distance(other: Numbers) -> tuple[float, ...]:
        bits = abs(other.bits - numbers.bits)
        return (
            other.kind != numbers.kind,
            # A float's error is set by its mantissa, and an integer's by what shares its scale.
            bits if numbers.kind == "float" else other.per_tensor != is_per_tensor,
            other.symmetric != numbers.symmetric,
            abs(math.log((other.group or _ROW) / (numbers.group or _ROW))),
            bits,
        )

    nearest = min(measured, key=distance)
    wanted, known = (rounding_error(one, thresholds.ROW_CREST) for one in (numbers, nearest))
    return errors[key_of(nearest)] * (wanted / known) ** 2


def part_of(site: str) -> str:
    """Return the part that a projection is in. Any token mixer counts as attention."""
    if site == sites.LM_HEAD:
        return LM_HEAD
    if sites.expert_of(site):
        return EXPERTS
    is_mlp = any(word in site for word in ("mlp", "moe", "feed_forward", "ffn", "expert"))
    return MLP if is_mlp else ATTENTION
