"""NaN, infinity and the range of float16."""

import math
from functools import partial

from quantcheck import _thresholds as thresholds
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.range.records import RangeRecord
from quantcheck._schema import sites
from quantcheck._schema.measurements import Range
from quantcheck._schema.problems import Problem

_WHILE_GENERATING = Problem(
    "non-finite",
    "The logits became NaN while generating, though scoring the same prompts stayed finite.",
    "Try another KV cache dtype or attention backend, and --dtype bfloat16.",
    spoils_answers=True,
)


def was_measured(case: Case) -> bool:
    return bool(case.ranges)


def assess(case: Case, defects: list[Problem]) -> Assessment:
    return Assessment(range_problems(case, defects))


def first_non_finite(case: Case) -> Range | None:
    broken = (peak for peak in case.of(RangeRecord).ranges if peak.non_finite)
    return min(broken, key=lambda peak: sites.depth_of(peak.site), default=None)


def is_finite(case: Case) -> bool:
    """Whether neither scoring nor generation met NaN or infinity."""
    surprisals = (answer.surprisal for answer in case.of(GenerationRecord).answers)
    return first_non_finite(case) is None and not any(map(math.isnan, surprisals))


def range_problems(case: Case, known: list[Problem]) -> list[Problem]:
    """Report the first non-finite module, or else activations near the limit of float16."""
    first = first_non_finite(case)
    if first is None:
        return _headroom(case) if is_finite(case) else [_WHILE_GENERATING]
    # A projection's input is made by the block around it: attention, or the activation.
    site = sites.parent_of(first.site) if first.site.endswith(sites.INPUT) else first.site
    earlier = [
        defect
        for defect in known
        if defect.sites and case.order(defect.sites[0]) <= case.order(first.site)
    ]
    if any(problem.code == "non-finite" for problem in earlier):
        return []
    reference = case.reference_ranges.get(first.site)
    peak = reference.absmax * case.basis.scale if reference else 0.0
    if (
        case.measured.engine.dtype == "float16"
        and peak > thresholds.FP16_MAX / thresholds.PEAK_SPREAD
    ):
        return [overflow(case, (site,), f"The reference reaches {peak:,.0f} here", peak)]
    count = f"{first.non_finite:,} values are" if first.non_finite > 1 else "1 value is"
    return [
        Problem(
            "non-finite",
            f"This is the first module whose output is not finite: {count} NaN or infinite.",
            "Check its scales for NaN, infinity and zero, and that none is missing.",
            evidence={"count": first.non_finite},
            sites=(site,),
            blame="unknown",
            loss_share=1.0,
            spoils_answers=True,
        )
    ]


def overflow(case: Case, where: tuple[str, ...], reach: str, peak: float | None) -> Problem:
    """Return the `fp16-overflow` problem. `reach` is the start of its message."""
    return Problem(
        "fp16-overflow",
        f"{reach} and float16 ends at 65,504. NaN spreads from there.",
        use_bfloat16(case),
        evidence={"peak": peak},
        sites=where,
        blame="dtype",
        loss_share=1.0,
    )


def use_bfloat16(case: Case) -> str:
    """Return the fix for a model that fails in float16, by where that dtype came from."""
    if case.flags.dtype in ("half", "float16"):
        return f"Serve with --dtype bfloat16, not --dtype {case.flags.dtype}."
    return 'Set "dtype": "bfloat16" in config.json, or serve with --dtype bfloat16.'


def _headroom(case: Case) -> list[Problem]:
    """Report activations that come near the limit of float16, or would pass it."""
    if not (ranges := case.of(RangeRecord).ranges):
        return []
    top = max(peak.absmax for peak in ranges)
    # The residual stream carries a peak through many layers. Name where it first gets near.
    first = next(peak for peak in ranges if peak.absmax >= 0.9 * top)
    note = partial(Problem, "fp16-headroom", evidence={"peak": top}, sites=(first.site,))
    if (
        case.measured.engine.dtype == "float16"
        and top * thresholds.FP16_HEADROOM > thresholds.FP16_MAX
    ):
        message = (
            f"Activations reach {top:,.0f} and float16 ends at 65,504: other prompts may overflow."
        )
        return [note(message, use_bfloat16(case), severity="warn")]
    if top > thresholds.FP16_MAX:
        message = f"Activations reach {top:,.0f}, so this model overflows if served in float16."
        fix = "Say in the model card that it needs bfloat16."
        return [note(message, fix, severity="info")]
    return []
