"""Faults of routed experts: each expert as the engine runs it, and each projection as stored."""

import math

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.formats.layouts import has_input_scale
from quantcheck._checkpoint.schemes import Scheme
from quantcheck._checks.case import Case
from quantcheck._checks.expected_error import expected_error, probe_limit
from quantcheck._checks.moe.records import MoERecord
from quantcheck._checks.probes.attribution import Attribution, norm_fault
from quantcheck._checks.probes.failures import (
    NON_FINITE_OUTPUT,
    Allowance,
    ProbeFailure,
    find_failure,
    gain_tolerance,
)
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.profiles.records import ProfilesRecord
from quantcheck._checks.weights.in_run import healthy_experts
from quantcheck._recording.manifest import RecordedMoEBlock
from quantcheck._schema import sites
from quantcheck._schema.codes import Blame
from quantcheck._schema.measurements import ProbeScore


def expert_faults(case: Case, attribution: Attribution) -> dict[str, ProbeFailure]:
    """Return the faults of experts, of their projections, and of the norms before them."""
    moe_blocks = case.manifest.mixtures if case.manifest else []
    in_engine = {
        site: fault
        for site in case.of(MoERecord).expert_probes
        if (fault := _in_engine(case, site))
    }
    faults = {}
    for site, score in case.of(ProfilesRecord).expert_files.items():
        # Then its weights are laid out in a way that the engine knows and we don't.
        is_scrambled = score.error > thresholds.MISREAD_ERROR > score.gain
        is_misread = is_scrambled and _expert(site) not in in_engine
        if not is_misread and (fault := failure_in_files(case, site, score)):
            faults[site] = fault
    explained = set(map(_expert, faults))
    faults |= {site: fault for site, fault in in_engine.items() if site not in explained}
    norms = {
        block.norm: fault
        for block in moe_blocks
        if block.norm
        and (fault := _norm_fault(case, attribution, block, explained | in_engine.keys()))
    }
    behind_bad_norm = tuple(f"{block.site}.experts." for block in moe_blocks if block.norm in norms)
    return norms | {
        site: fault for site, fault in faults.items() if not site.startswith(behind_bad_norm)
    }


def expert_blame(case: Case, site: str) -> Blame:
    """Return whether a failing expert is the fault of its stored weights or of the engine."""
    read = case.of(ProfilesRecord).expert_files
    if site in read and failure_in_files(case, site, read[site]):
        return "weights"
    leaves = [part.leaf for part in case.naming.experts(site).values()]
    # The files' check reads neither of these.
    has_more = any("bias" in leaf for leaf in leaves) or has_input_scale(leaves)
    was_read = f"{site}.up_proj" in read or site in healthy_experts(case)
    return "engine" if was_read and not has_more else "unknown"


def _norm_fault(
    case: Case, attribution: Attribution, block: RecordedMoEBlock, failing: set[str]
) -> ProbeFailure | None:
    """Return the fault of a norm that only experts read, if it changed and most of them fail."""
    if block.norm in attribution.faults or block.norm in attribution.rebased:
        return attribution.faults.get(block.norm or "")
    count = sum(site.startswith(f"{block.site}.experts.") for site in failing)
    for change in (norm for norm in case.of(ProbesRecord).norms if norm.site == block.norm):
        if not change.error <= thresholds.NORM_CHANGE and 2 * count > block.experts:
            return norm_fault(change)
    return None


def failure_in_files(case: Case, site: str, score: ProbeScore) -> ProbeFailure | None:
    """Judge a projection that was dequantized from the files, by its weights' format alone."""
    # The files of a model that is quantized as it loads are still in 16 bits.
    scheme = Scheme() if case.online_scheme else Scheme(case.scheme(site).weights)
    cost = expected_error(scheme)
    allowance = Allowance(cost, probe_limit(scheme, cost))
    return find_failure(score, allowance)


def _in_engine(case: Case, site: str) -> ProbeFailure | None:
    """Judge one expert's outputs in the engine."""
    found, scheme = case.of(MoERecord).expert_probes[site], case.scheme(site)
    if not math.isfinite(found.median):
        return NON_FINITE_OUTPUT
    cost = expected_error(scheme)
    limit = thresholds.EXPERT_MARGIN * probe_limit(scheme, cost)
    limit = case.beyond_noise(sites.parent_of(site), limit)
    shift = thresholds.EXPERT_PROJECTIONS * gain_tolerance(cost) if scheme.bits < 8 else 0.0
    if found.median > limit or abs(found.gain - 1) > max(thresholds.EXPERT_GAIN_SHIFT, shift):
        text = f"is off by {found.median:.0%} (gain {found.gain:.2f}) when tokens are sent to it"
        return ProbeFailure("error", text)
    return None


def _expert(site: str) -> str:
    found = sites.expert_of(site)
    return f"{found[0]}.{found[1]}" if found else site
