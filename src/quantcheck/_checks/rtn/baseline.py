"""Compose the RTN baseline of QUANT's scheme from the reference's sensitivities.

Small errors add to KL by their squares. So each projection costs its part's KL under the
perturbation, times its squared error in QUANT's format over the part's under that perturbation.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.fusion import ROUTERS
from quantcheck._checkpoint.schemes import UNKNOWN, Numbers, Scheme
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.rtn import formats
from quantcheck._checks.rtn.formats import DENSE, EXPERTS, INT8, KV_CACHE, LM_HEAD, W4A16, part_of
from quantcheck._errors import UnmeasurableError
from quantcheck._lint.records import NO_FILES
from quantcheck._schema import sites
from quantcheck._schema.measurements import RoundingErrors, Sensitivities, TokenScores

# By KV-cache dtype: its squared error over E4M3's. One mantissa bit fewer doubles the step.
_CACHE_ERRORS = {"fp8": 1.0, "fp8_e4m3": 1.0, "fp8_ds_mla": 1.0, "fp8_inc": 1.0, "fp8_e5m2": 4.0}
_TINY = 1e-12


@dataclass(frozen=True, slots=True)
class Cost:
    """What RTN costs in one projection."""

    squared_error: float
    # As a multiple of the KL with every weight perturbed.
    kl: float


@dataclass(frozen=True, slots=True)
class Baseline:
    # By part, with "floor" for the reference's own rounding. Each is a multiple of the profile.
    parts: dict[str, float] = field(default_factory=dict)
    projections: dict[str, Cost] = field(default_factory=dict)
    # W4A16 took the place of a scheme that is unknown, or has under 4 bits.
    is_w4a16: bool = False
    # Why there is no baseline.
    reason: str | None = None


@once_per_case
def baseline_of(case: Case) -> Baseline:
    try:
        return _compose(case, _sensitivities(case))
    except UnmeasurableError as error:
        return Baseline(reason=str(error))


def _sensitivities(case: Case) -> Sensitivities:
    manifest = case.manifest
    assert manifest is not None
    if manifest.sensitivities:
        return manifest.sensitivities
    if manifest.streamed:
        raise UnmeasurableError("the reference ran with disk offload")
    raise UnmeasurableError(manifest.no_sensitivities or "the recording is from an earlier release")


def _compose(case: Case, measured: Sensitivities) -> Baseline:
    assert case.manifest is not None
    floor, together = case.kl_floor, max(measured.together, _TINY)
    rates = _rates(measured, floor)
    on_weights, on_inputs = _integer_corrections(measured, rates, floor)
    parts, projections, is_w4a16 = defaultdict[str, float](float), {}, False
    for site, (scheme, errors) in _quantized_projections(case, measured).items():
        if scheme.weights.bits < 4:
            scheme, is_w4a16 = Scheme(W4A16), True
        # What the reference has rounded already is in both models.
        shared, part = case.reference_scheme(site), part_of(site)
        weights = inputs = 0.0
        if str(scheme.weights) != str(shared.weights):
            weights = formats.error_in(scheme.weights, errors.weights, formats.WEIGHT_FORMATS)
        if str(scheme.activations) != str(shared.activations):
            known = formats.ACTIVATION_FORMATS
            inputs = formats.error_in(scheme.activations, errors.activations, known)
        squared_error = weights + inputs
        if scheme.activations.kind == "float":
            inputs *= thresholds.FLOAT_INPUTS_WEIGHT
        if part in DENSE:
            weights *= _corrected(scheme.weights, W4A16, on_weights)
            inputs *= _corrected(scheme.activations, INT8, on_inputs)
        kl = rates[part] * (weights + inputs)
        projections[site] = Cost(squared_error, kl / together)
        parts[part] += kl / together
    if case.inventory is not NO_FILES and case.has_quantized_cache:
        parts[KV_CACHE] = _cache_kl(case, measured, floor) / together
    if not (KV_CACHE in parts or any(cost.squared_error for cost in projections.values())):
        raise UnmeasurableError("nothing is quantized that is not in the reference")
    return Baseline(parts | {"floor": floor / together}, projections, is_w4a16)


def _rates(measured: Sensitivities, floor: float) -> dict[str, float]:
    """Return each part's KL for a unit of squared error.

    The parts were perturbed alone, so they are scaled to add up to all of them together.
    """
    alone = {part: max(kl - floor, 0.0) for part, kl in measured.weights.items() if part != LM_HEAD}
    scale = max(measured.together - floor, 0.0) / max(sum(alone.values()), _TINY)
    kl = {part: scale * own for part, own in alone.items()} | {LM_HEAD: measured.weights[LM_HEAD]}
    perturbed = defaultdict[str, float](float)
    for site, errors in measured.errors.items():
        perturbed[part_of(site)] += errors.perturbed
    return {part: own / max(perturbed[part], _TINY) for part, own in kl.items()}


def _integer_corrections(
    measured: Sensitivities, rates: dict[str, float], floor: float
) -> tuple[float, float]:
    """Return the measured KL of integer weights, and of integer inputs, over what `rates` predict.

    An integer format's error is in the few projections that have outliers, and those may be more
    or less sensitive than the rest of their part.
    """
    weights = inputs = _TINY
    for site, errors in measured.errors.items():
        if (part := part_of(site)) in DENSE:
            weights += rates[part] * errors.weights[formats.key_of(W4A16)]
            inputs += rates[part] * errors.activations[formats.key_of(INT8)]
    int4, int8 = (max(kl - floor, 0.0) for kl in (measured.int4_weights, measured.int8_inputs))
    return int4 / weights, int8 / inputs


def _corrected(numbers: Numbers, measured: Numbers, correction: float) -> float:
    """Return the share of a correction, measured in one integer format, that holds for another.

    Part of it is down to how each value happened to round. So any other integer format gets the
    geometric mean of the two estimates.
    """
    if numbers.kind != "int":
        return 1.0
    return correction if numbers == measured else math.sqrt(correction)


def _quantized_projections(
    case: Case, measured: Sensitivities
) -> dict[str, tuple[Scheme, RoundingErrors]]:
    """Return each quantized projection's scheme and errors, by site.

    Raises UnmeasurableError if QUANT has quantized a module that the baseline leaves out.
    """
    assert case.manifest is not None
    if case.inventory is NO_FILES:
        if case.manifest.has_experts and EXPERTS not in measured.weights:
            raise UnmeasurableError("the reference's experts could not be rounded")
        return {
            site: (UNKNOWN, own) for site, own in measured.errors.items() if site != sites.LM_HEAD
        }
    found = {site: (case.own_scheme(site), own) for site, own in measured.errors.items()}
    covered = {case.naming.module(_stored_site(site)) for site in found}
    for module, scheme in case.loaded_schemes.items():
        site = case.naming.site(module)
        is_shared = str(scheme) == str(case.reference_scheme(site))
        if scheme.bits < 16 and module not in covered and not is_shared:
            found |= _unmeasured(case, measured, module, scheme)
    return {site: pair for site, pair in found.items() if pair[0].bits < 16}


def _stored_site(site: str) -> str:
    """A layer's experts have one scheme."""
    return expert[0] if (expert := sites.expert_of(site)) else site


def _unmeasured(
    case: Case, measured: Sensitivities, module: str, scheme: Scheme
) -> dict[str, tuple[Scheme, RoundingErrors]]:
    """Account for a quantized module that no pass called. It is taken for one of its part."""
    site = case.naming.site(module)
    if sites.is_auxiliary(site):
        scored = (case.prompts[score.prompt] for score in case.of(LogitsRecord).scores)
        if site.startswith(sites.TAIL) or not any(prompt.images for prompt in scored):
            return {}
    elif sites.layer_of(site) is not None and ROUTERS.isdisjoint(site.split(".")):
        like = [own for other, own in measured.errors.items() if part_of(other) == part_of(site)]
        if like and part_of(site) != EXPERTS:
            return {site: (scheme, sorted(like, key=lambda own: own.perturbed)[len(like) // 2])}
    raise UnmeasurableError(f"it does not cover {module}, which is quantized")


def _cache_kl(case: Case, measured: Sensitivities, floor: float) -> float:
    assert case.manifest is not None
    dtype = case.measured.engine.kv_cache_dtype
    if dtype == case.manifest.engine.kv_cache_dtype:
        return 0.0
    if measured.fp8_cache is None or dtype not in _CACHE_ERRORS:
        raise UnmeasurableError(f"it does not cover the {dtype} KV cache")
    return max(measured.fp8_cache - floor, 0.0) * _CACHE_ERRORS[dtype]


def token_baselines(case: Case, scores: list[TokenScores]) -> list[list[float]] | None:
    """Return RTN's KL for each of the scored tokens, in the order of the scores.

    A token that was not in the profile gets the mean of those of its kind of prompt. A traffic
    prompt that was not has no baseline.
    """
    baseline = baseline_of(case)
    if baseline.reason:
        return None
    profile, factor = _sensitivities(case).profile, sum(baseline.parts.values())
    by_kind: dict[str, list[float]] = defaultdict(list)
    for prompt, kl in profile.items():
        by_kind[case.prompts[prompt].kind] += kl
    means = {kind: statistics.fmean(kl) for kind, kl in by_kind.items()}
    found: list[list[float]] = []
    for score in scores:
        if case.prompts[score.prompt].traffic and score.prompt not in profile:
            found.append([])
            continue
        own = profile.get(score.prompt, [])[: len(score.kl)]
        usual = means.get(case.prompts[score.prompt].kind, _sensitivities(case).together)
        found.append([factor * kl for kl in own + [usual] * (len(score.kl) - len(own))])
    return found
