"""Scales, zero points and weights that no quantizer means to write."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.fusion import FUSED_INTO
from quantcheck._lint.module_map import CheckpointProjection, FusedModule, ModuleMap
from quantcheck._lint.scan import Codes, Scales, Scanned
from quantcheck._schema.problems import Problem
from quantcheck._wording import some

_FP8_MAX, _FP4_MAX = 448.0, 6.0
# Attention masks, and bounds that clip nothing.
_MAY_BE_INFINITE = ("mask", "masked_bias", "_min", "_max")
_Test = Callable[[str], bool]
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_EXPORT_AGAIN = "Quantize and export again, and check the calibration run for NaN or idle modules."


def value_problems(
    module_map: ModuleMap, scanned: Scanned, may_be_dead: _Test
) -> Iterator[Problem]:
    """Check the scanned values. `may_be_dead` tells if the reference's module is all zeros."""
    for name, found in scanned.items():
        is_finite = found.is_finite if isinstance(found, Codes) else math.isfinite(found.peak)
        if not is_finite and module_map.is_loaded(name) and not name.endswith(_MAY_BE_INFINITE):
            module, _, leaf = name.rpartition(".")
            code = "bad-weights" if isinstance(found, Codes) else "bad-scale"
            yield Problem(code, f"Its {leaf} holds NaN or infinity.", _EXPORT_AGAIN, (module,))
    sizes: dict[str, dict[str, float]] = defaultdict(dict)
    for fused in (fused for fused in module_map.fused_modules if not fused.is_stacked):
        kind = re.sub(r"\d+", "N", fused.name)
        for projection in fused.projections:
            own = {
                leaf: summary
                for leaf in projection.tensors
                if (summary := scanned.get(f"{projection.name}.{leaf}"))
            }
            yield from _weight_problems(fused, projection, own, may_be_dead)
            if projection.is_quantized and not projection.choice.layout.is_plain:
                yield from _zero_point_problems(projection, own)
                yield from _input_problems(projection, own)
                yield from _scale_problems(
                    projection, own, sizes[f"{kind}.{projection.role}"], may_be_dead
                )
        yield from _global_scale_problems(fused, scanned)
    for alike in sizes.values():
        yield from _outlier_problems(alike)
    yield from _cache_problems(scanned)


def _weight_problems(
    fused: FusedModule, projection: CheckpointProjection, own: Scanned, may_be_dead: _Test
) -> Iterator[Problem]:
    layout = projection.choice.layout
    leaf = layout.codes if layout.codes in own else "weight"
    codes = own.get(leaf)
    if not isinstance(codes, Codes) or projection.tensors[leaf].elements < 2:
        return
    # Some towers start a projection at zero on purpose.
    is_dead = codes.constant is not None and codes.is_finite and fused.kind != "tower"
    if is_dead and not may_be_dead(projection.name):
        what = "zero" if codes.constant == 0 else "the same"
        message = f"Every value in its {leaf} is {what}: the module is dead."
        yield Problem(
            "bad-weights", message, _EXPORT_AGAIN, (projection.name,), evidence={"dead": True}
        )
    is_large = projection.tensors[leaf].bytes >= thresholds.FEWEST_CODES
    if (
        is_large
        and min(codes.tails) > thresholds.EACH_TAIL
        and sum(codes.tails) > thresholds.BOTH_TAILS
    ):
        message = (
            "Its codes bunch at both ends of their range instead of the middle, as signed values "
            "do when they are packed as unsigned."
        )
        fix = f"Add {2 ** (layout.bits - 1)} to the signed codes before packing, and export again."
        yield Problem("bad-weights", message, fix, (projection.name,))


def _zero_point_problems(projection: CheckpointProjection, own: Scanned) -> Iterator[Problem]:
    layout = projection.choice.layout
    zeros = own.get(layout.zeros)
    if not isinstance(zeros, Codes) or not layout.is_packed_integer or 32 % layout.bits:
        return
    if layout.packing == "gptq" and not layout.zero_points and zeros.constant is None:
        message = (
            'Its zero points vary, and the config says "sym": true, so vLLM ignores them and '
            "shifts the weights."
        )
        yield Problem(
            "bad-zero-points", message, "Quantize again with sym=True.", (projection.name,)
        )
    if layout.zero_points and zeros.constant in (0, 2**32 - 1) and layout.packing != "gptq":
        message = (
            "Its zero points are all at one end of their range, which gives every weight one sign."
        )
        yield Problem("bad-zero-points", message, _EXPORT_AGAIN, (projection.name,))


def _scale_problems(
    projection: CheckpointProjection, own: Scanned, alike: dict[str, float], may_be_dead: _Test
) -> Iterator[Problem]:
    layout, place = projection.choice.layout, (projection.name,)
    scales = own.get(layout.scale)
    if not isinstance(scales, Scales):
        return
    factor = _largest_code(layout)
    for leaf in _GLOBAL_SCALES:
        if isinstance(single := own.get(leaf), Scales) and math.isfinite(single.peak):
            if single.peak == 0:
                yield Problem("bad-scale", f"Its {leaf} is zero.", _EXPORT_AGAIN, place)
                return
            factor *= single.peak if leaf == "weight_scale_2" else 1 / single.peak
    if not math.isfinite(scales.peak):
        return
    share = (
        f"{scales.zeros:,} of its {scales.elements:,} scales are zero, which erases their weights."
    )
    if scales.zeros > thresholds.DEAD_SCALES * scales.elements:
        if not may_be_dead(projection.name):
            yield Problem("bad-scale", share, _EXPORT_AGAIN, place, evidence={"dead": True})
        return
    # A scale that is itself in 8 bits underflows for a healthy group of small weights.
    if scales.zeros and projection.tensors[layout.scale].bits > 8:
        fix = "If those weights are not zero in the reference too, export again."
        yield Problem("bad-scale", share, fix, place, "warn")
    typical, peak = scales.median * factor, scales.peak * factor
    largest = thresholds.LARGEST_TYPICAL_WEIGHT
    is_garbled = peak > max(largest, thresholds.PEAK_OVER_TYPICAL * typical)
    if typical > largest or peak > thresholds.FP16_MAX or is_garbled:
        message = f"Its scales make weights of up to {peak:.3g}."
        if layout.packing == "fp4" and layout.singles:
            message += " Its global scale may be inverted."
        yield Problem("bad-scale", message, _EXPORT_AGAIN, place)
    else:
        alike[projection.name] = typical


def _outlier_problems(alike: dict[str, float]) -> Iterator[Problem]:
    """Compare the typical weight of one kind of projection across the layers."""
    if len(alike) < thresholds.FEWEST_ALIKE or not (usual := statistics.median(alike.values())):
        return
    for name, typical in alike.items():
        if not thresholds.BELOW_ITS_LIKE < typical / usual < thresholds.ABOVE_ITS_LIKE:
            ratio = typical / usual
            message = f"Its weights are {ratio:.3g} times the size of its peers in other layers."
            fix = "Run quantcheck compare, which tells whether the reference's are too."
            yield Problem("bad-scale", message, fix, (name,), "warn")


def _input_problems(projection: CheckpointProjection, own: Scanned) -> Iterator[Problem]:
    layout = projection.choice.layout
    for leaf in ("input_scale", "activation_scale", "input_global_scale"):
        scale = own.get(leaf)
        if leaf not in layout.singles or not isinstance(scale, Scales) or math.isinf(scale.peak):
            continue
        fix = "Calibrate again so that every module sees data."
        if scale.peak == 0:
            yield Problem("bad-scale", f"Its {leaf} is zero.", fix, (projection.name,))
            continue
        span = {"fp4": _FP8_MAX * _FP4_MAX, "fp8": _FP8_MAX}.get(layout.packing, 127)
        limit = span * (1 / scale.peak if leaf == "input_global_scale" else scale.peak)
        if not thresholds.INPUT_LIMITS[0] < limit < thresholds.INPUT_LIMITS[1]:
            message = f"Its {leaf} is set for inputs of up to {limit:.3g}, which is not plausible."
            yield Problem("bad-scale", message, fix, (projection.name,), "warn")


def _global_scale_problems(fused: FusedModule, scanned: Scanned) -> Iterator[Problem]:
    by_expert: dict[int | None, dict[str, float]] = defaultdict(dict)
    for projection in fused.projections:
        if projection.role in FUSED_INTO and projection.choice.layout.packing == "fp4":
            for leaf in _GLOBAL_SCALES:
                scale = scanned.get(f"{projection.name}.{leaf}")
                if isinstance(scale, Scales) and 0 < scale.peak < math.inf:
                    by_expert[projection.expert][projection.name] = scale.peak
    for scales in by_expert.values():
        if (ratio := max(scales.values()) / min(scales.values())) > thresholds.EQUAL_SCALES:
            listed = some(
                f"{name.rpartition('.')[2]} {scale:.4g}" for name, scale in scales.items()
            )
            usual = statistics.median_low(scales.values())
            odd = [name for name, scale in scales.items() if scale != usual or len(scales) == 2]
            yield Problem(
                "unequal-global-scales",
                f"vLLM keeps one global scale for shards that it fuses, and these differ "
                f"({listed}), so some are scaled wrongly by {ratio:.3g}.",
                "Quantize again with one global scale for each fused group.",
                tuple(odd),
                "fail" if ratio > thresholds.FAR_SCALES else "warn",
            )


def _cache_problems(scanned: Scanned) -> Iterator[Problem]:
    fix = "Calibrate k_scale and v_scale again, or serve with a 16-bit --kv-cache-dtype."
    for name, scale in scanned.items():
        if isinstance(scale, Scales) and name.endswith((".k_scale", ".v_scale")):
            module, _, leaf = name.rpartition(".")
            if scale.zeros:
                yield Problem("cache-scales", f"Its {leaf} is zero.", fix, (module,))
            elif leaf == "k_scale" and scale.peak * _FP8_MAX < thresholds.LEAST_KEY_LIMIT:
                message = f"Its k_scale clips keys at {scale.peak * _FP8_MAX:.2g}, which is tiny."
                yield Problem("cache-scales", message, fix, (module,), "warn")


def _largest_code(layout: Layout) -> float:
    return {"fp8": _FP8_MAX, "fp4": _FP4_MAX}.get(layout.packing, 2.0 ** (layout.bits - 1))
