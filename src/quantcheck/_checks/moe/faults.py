"""Routed experts: each whole as the engine runs it, and each projection as the files have it."""

import math

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import Scheme
from quantcheck._checks import expected_error as expected
from quantcheck._checks.case import Case
from quantcheck._checks.moe.records import MoERecord
from quantcheck._checks.probes.attribution import Attribution, norm_fault
from quantcheck._checks.probes.failures import Allowance, ProbeFailure, find_failure, gain_tolerance
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.weights.records import WeightsRecord
from quantcheck._recording.manifest import RecordedMoEBlock
from quantcheck._schema import sites
from quantcheck._schema.codes import Blame
from quantcheck._schema.measurements import ProbeScore


def expert_faults(case: Case, attribution: Attribution) -> dict[str, ProbeFailure]:
    measured, mixtures = case.measured, case.manifest.mixtures if case.manifest else []
    whole = {
        site: fault
        for site in measured.of(MoERecord).expert_probes
        if (fault := _in_engine(case, site))
    }
    faults = {}
    for site, score in measured.of(WeightsRecord).expert_files.items():
        # Then its weights are laid out in a way that the engine knows and we don't.
        is_scrambled = score.error > thresholds.MISREAD_ERROR > score.gain
        is_misread = is_scrambled and _expert(site) not in whole
        if not is_misread and (fault := failure_in_files(case, site, score)):
            faults[site] = fault
    explained = set(map(_expert, faults))
    faults |= {site: fault for site, fault in whole.items() if site not in explained}
    norms = {
        it.norm: fault
        for it in mixtures
        if it.norm and (fault := _norm_fault(case, attribution, it, explained | whole.keys()))
    }
    behind_bad_norm = tuple(f"{it.site}.experts." for it in mixtures if it.norm in norms)
    return norms | {site: it for site, it in faults.items() if not site.startswith(behind_bad_norm)}


def expert_blame(case: Case, site: str) -> Blame:
    read = case.of(WeightsRecord).expert_files
    if site in read and failure_in_files(case, site, read[site]):
        return "weights"
    leaves = (part.leaf for part in case.naming.experts(site).values())
    # The files' check reads neither of these.
    has_more = any("bias" in leaf or "input" in leaf for leaf in leaves)
    return "engine" if f"{site}.up_proj" in read and not has_more else "unknown"


def _norm_fault(
    case: Case, attribution: Attribution, mixture: RecordedMoEBlock, failing: set[str]
) -> ProbeFailure | None:
    """A norm that only experts read is at fault if it moved, and most of them fail."""
    if mixture.norm in attribution.faults or mixture.norm in attribution.rebased:
        return attribution.faults.get(mixture.norm or "")
    count = sum(it.startswith(f"{mixture.site}.experts.") for it in failing)
    for change in (it for it in case.of(ProbesRecord).norms if it.site == mixture.norm):
        if not change.error <= thresholds.NORM_CHANGE and 2 * count > mixture.experts:
            return norm_fault(change)
    return None


def failure_in_files(case: Case, site: str, score: ProbeScore) -> ProbeFailure | None:
    # Those of a model that is quantized as it loads are still in 16 bits.
    scheme = Scheme() if case.at_load else Scheme(case.scheme(site).weights)
    cost = expected.expected_error(scheme)
    allowance = Allowance(cost, expected.probe_limit(scheme, cost))
    return find_failure(score, allowance)


def _in_engine(case: Case, site: str) -> ProbeFailure | None:
    found, scheme = case.of(MoERecord).expert_probes[site], case.scheme(site)
    if not math.isfinite(found.median):
        return ProbeFailure("non-finite", "answers finite input with NaN or infinity")
    cost = expected.expected_error(scheme)
    limit = thresholds.EXPERT_MARGIN * expected.probe_limit(scheme, cost)
    shift = thresholds.EXPERT_PROJECTIONS * gain_tolerance(cost) if scheme.bits < 8 else 0.0
    if found.median > limit or abs(found.gain - 1) > max(thresholds.EXPERT_GAIN_SHIFT, shift):
        text = f"is off by {found.median:.0%} (gain {found.gain:.2f}) when tokens are sent to it"
        return ProbeFailure("error", text)
    return None


def _expert(site: str) -> str:
    found = sites.expert_of(site)
    return f"{found[0]}.{found[1]}" if found else site
