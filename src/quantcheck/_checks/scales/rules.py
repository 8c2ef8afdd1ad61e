"""Static scales that clip the reference's activations, or are far too coarse for them."""

from collections import defaultdict
from typing import TYPE_CHECKING, Literal

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.experts import expert_part
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.scales.records import ScaleErrors, ScalesRecord
from quantcheck._checks.scales.stored import StoredScale, stored_scales
from quantcheck._schema import sites
from quantcheck._schema.measurements import RAN, Measurements
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Severity
from quantcheck._wording import some

if TYPE_CHECKING:
    from quantcheck._checks.case import Case

_Kind = Literal["clipped", "coarse"]
_FIXES = {
    "activation-scales": "Calibrate again on more varied data, or use dynamic activations.",
    "cache-scales": "Calibrate k_scale and v_scale again, or serve with a 16-bit --kv-cache-dtype.",
}
_MOST_NAMED = 3


def conclude(evidence: Evidence, case: "Case", so_far: Assessment) -> Assessment:
    # A defect changes the activations in its layer, and may be this very scale, seen by a probe.
    defects = [problem for problem in so_far.problems if problem.blamed]
    broken = {sites.group_of(site) for defect in defects for site in defect.sites}
    is_cache_blamed = any(defect.blamed == "kv-cache" for defect in defects)
    groups: dict[tuple[bool, _Kind], list[tuple[ScaleErrors, Severity]]] = defaultdict(list)
    measured = case.of(ScalesRecord).measured
    for errors in sorted(measured, key=lambda errors: sites.forward_order(errors.scale.site)):
        is_cache = errors.scale.scaled != "inputs"
        is_named = sites.group_of(errors.scale.site) in broken or (is_cache and is_cache_blamed)
        if not is_named and (fault := _fault(errors)):
            is_used = not is_cache or case.has_quantized_cache or case.inventory.has_fp8_cache
            groups[is_cache, fault[0]].append((errors, fault[1] if is_used else "warn"))
    problems = [_problem(kind, group) for (_, kind), group in groups.items()]
    return Assessment([*problems, *_weight_only(case), *_unreached_notes(case)])


def assess_files(evidence: Evidence, so_far: Assessment) -> Assessment:
    """Say that the static scales were not judged, if values were read and no reference ran."""
    has_activations = isinstance(evidence.measured, Measurements) and evidence.manifest
    linted = evidence.linted
    if has_activations or linted is None or linted.checks.get("lint-values") != RAN:
        return Assessment()
    if not (count := len(list(stored_scales(linted.inventory.tensors)))):
        return Assessment()
    message = (
        f"Its {count:,} static activation or KV-cache scales were not judged: that takes the "
        "reference's activations, from a run of `compare`."
    )
    return Assessment([Problem("not-checked", message, "", severity="info")])


def _fault(errors: ScaleErrors) -> tuple[_Kind, Severity] | None:
    warn_from, fail_from = thresholds.SCALE_CLIPPING
    if errors.clipping > fail_from:
        return "clipped", "fail"
    if errors.clipping > warn_from or errors.pooled_clipping > thresholds.POOLED_CLIPPING:
        return "clipped", "warn"
    warn_from, fail_from = thresholds.SCALE_ROUNDING
    if errors.rounding > max(warn_from, thresholds.ROUNDING_OVER_FITTED * errors.fitted_rounding):
        return "coarse", "fail" if errors.rounding > fail_from else "warn"
    return None


def _problem(kind: _Kind, group: list[tuple[ScaleErrors, Severity]]) -> Problem:
    """One finding for scales that are wrong in the same way. It describes the first that fails."""
    group = sorted(group, key=lambda found: found[1] != "fail")
    (errors, severity), scale = group[0], group[0][0].scale
    name = {"inputs": "input scale", "keys": "k_scale", "values": "v_scale"}[scale.scaled]
    error = errors.clipping if kind == "clipped" else errors.rounding
    cost = (
        f"Clipping costs a token {error:.0%} on average, and {errors.pooled_clipping:.0%} of all."
    )
    if kind == "coarse":
        cost = (
            f"Rounding costs {error:.0%}, and {errors.fitted_rounding:.1%} with a scale that fits."
        )
    message = (
        f"Its {name} is set for {scale.scaled} of up to {scale.high:.3g}, and the reference's "
        f"reach {errors.peak:.3g}. {cost}"
    )
    if len(group) > 1:
        message += f" {len(group) - 1:,} more scales are off in the same way."
    code = "activation-scales" if scale.scaled == "inputs" else "cache-scales"
    return Problem(
        code,
        message,
        _FIXES[code],
        severity=severity,
        sites=tuple(dict.fromkeys(found.scale.site for found, _ in group)),
        evidence={"fault": kind, "limit": scale.high, "peak": errors.peak, "error": error},
    )


def unreached(case: "Case") -> list[StoredScale]:
    """Return the stored scales that no replayed activation reached."""
    measured = [errors.scale for errors in case.of(ScalesRecord).measured]
    reached = {(sites.group_of(one.site), one.scaled, one.is_within_experts) for one in measured}

    def is_reached(name: str, module: str, scaled: str) -> bool:
        part = expert_part(name)
        is_within = part is not None and part.role == "down_proj"
        return (sites.group_of(case.naming.site(module)), scaled, is_within) in reached

    return [one for one in stored_scales(case.inventory.tensors) if not is_reached(*one)]


def untested(case: "Case") -> list[str]:
    """Return the input scales that no activation reached, in layers whose kernels ignore some."""
    layers = set(map(sites.group_of, case.of(ScalesRecord).unapplied))
    return [
        one.name
        for one in (unreached(case) if layers else [])
        if one.scaled == "inputs" and sites.group_of(case.naming.site(one.module)) in layers
    ]


def _weight_only(case: "Case") -> list[Problem]:
    if not (unapplied := case.of(ScalesRecord).unapplied):
        return []
    message = (
        f"This device's kernels ignore the activation scales of {len(unapplied):,} modules, as "
        "weight-only kernels do. So KL is the weights' alone, and will be higher on a device that "
        "quantizes the activations."
    )
    fix = "Check it on the kind of GPU that will serve it. NVFP4 activations need Blackwell."
    return [Problem("weight-only-kernel", message, fix, severity="warn")]


def _unreached_notes(case: "Case") -> list[Problem]:
    if case.manifest is None or not (left := unreached(case)):
        return []
    message = (
        f"The static scales of {some(dict.fromkeys(one.module for one in left), _MOST_NAMED)} "
        "were not judged on the reference's activations, which could not be captured there."
    )
    return [Problem("not-checked", message, "", severity="info")]
