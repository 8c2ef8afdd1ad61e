"""Which module a failed probe is down to, once healthy changes of basis are set aside."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.formats.layouts import has_input_scale
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.expected_error import probe_limit
from quantcheck._checks.probes.failures import Allowance, ProbeFailure, find_failure, gain_tolerance
from quantcheck._checks.probes.records import NormChange, Probe, ProbesRecord
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProbeScore


@dataclass(slots=True)
class Attribution:
    faults: dict[str, ProbeFailure] = field(default_factory=dict)
    # The score that each projection was judged by.
    scores: dict[str, ProbeScore] = field(default_factory=dict)
    # Norms and pairs that changed and kept their product.
    rebased: set[str] = field(default_factory=set)


@once_per_case
def attribute(case: Case) -> Attribution:
    """Judge every probe, and assign each failure to the norm or projection that causes it."""
    probes = {probe.site: probe for probe in case.of(ProbesRecord).probes}
    attribution = Attribution(scores={site: probe.score for site, probe in probes.items()})
    for change in case.of(ProbesRecord).norms:
        readers = [probe for site, probe in probes.items() if case.facts[site].norm == change.site]
        _judge_norm(case, change, readers, attribution)
    blamed_norms = set(attribution.faults)
    for site, score in attribution.scores.items():
        fault = failure_of(case, site, score)
        # In a smoothed checkpoint, no probe gets past a bad norm.
        is_echo = case.facts[site].norm in blamed_norms and score is probes[site].score
        if fault and not is_echo:
            attribution.faults.setdefault(site, fault)
    _judge_pairs(case, list(probes.values()), attribution)
    _judge_medians(case, attribution)
    _judge_clipping(case, probes, attribution)
    _judge_quiet_bands(case, list(probes.values()), attribution)
    return attribution


def failure_of(
    case: Case, site: str, score: ProbeScore, producer: str | None = None
) -> ProbeFailure | None:
    """Judge a projection's score, or that of it and its `producer` run as a pair."""
    members = [site] if producer is None else [site, producer]
    errors = [case.expected_probe_error(member) for member in members]
    limits = map(probe_limit, (case.scheme(member) for member in members), errors)
    can_clip = producer is None and has_input_scale(case.naming.tensors(site))
    rounds = any(case.scheme(member).activations.bits < 16 for member in members)
    return find_failure(
        score, Allowance(math.hypot(*errors), math.hypot(*limits), rounds, can_clip)
    )


def _judge_norm(
    case: Case, change: NormChange, readers: list[Probe], attribution: Attribution
) -> None:
    """Decide whether a changed norm was smoothed into its `readers`, or which is at fault."""
    if not readers:
        # The experts read this one, and their probes go through it.
        moe_norms = [block.norm for block in case.manifest.mixtures] if case.manifest else []
        if not change.error <= thresholds.NORM_CHANGE and change.site not in moe_norms:
            attribution.faults[change.site] = norm_fault(change)
        return
    without_norm = {
        reader.site: reader.without_norm for reader in readers if reader.without_norm is not None
    }
    if not without_norm:
        return
    failing = [reader.site for reader in readers if failure_of(case, reader.site, reader.score)]
    # These readers still expect the reference's norm.
    left_behind = [
        site
        for site, score in without_norm.items()
        if not failure_of(case, site, score) and not attribution.scores[site].error <= score.error
    ]
    moved = not change.error <= thresholds.NORM_CHANGE
    if 2 * len(left_behind) > len(readers):
        if moved or set(failing) & set(left_behind):
            attribution.faults[change.site] = norm_fault(change)
        attribution.scores |= without_norm
    elif moved and len(failing) == len(readers) and not _all_dead_or_broken(readers, change):
        attribution.faults[change.site] = norm_fault(change)
    else:
        attribution.rebased.add(change.site)
        norm = case.naming.module(change.site)
        for site in set(failing) & set(left_behind):
            attribution.faults[site] = ProbeFailure(
                "uncompensated", f"was not rescaled when {norm} was"
            )


def _all_dead_or_broken(readers: list[Probe], change: NormChange) -> bool:
    """Whether all readers of a healthy-looking norm give zero or NaN, and so are at fault."""
    looks_healthy = math.isfinite(change.error) and change.gain != 0
    return looks_healthy and all(not abs(reader.score.gain) > 0 for reader in readers)


def norm_fault(change: NormChange) -> ProbeFailure:
    if not math.isfinite(change.error):
        return ProbeFailure("non-finite", "has weights that are NaN or infinite")
    if math.isclose(change.error, abs(change.gain - 1), rel_tol=0.05):
        return ProbeFailure("norm", f"is scaled by {change.gain:.3g}, and nothing makes up for it")
    return ProbeFailure("norm", f"is off by {change.error:.0%}, and nothing makes up for it")


def _judge_pairs(case: Case, probes: list[Probe], attribution: Attribution) -> None:
    """Clear the pairs (v and o, up and down) whose errors cancel, and place the others' faults."""
    pairs = [(probe.site, probe.pair) for probe in probes if probe.pair]
    broken = []
    for site, pair in pairs:
        fault = failure_of(case, site, pair.score, pair.producer)
        if fault is None and pair.cancellation < thresholds.CANCELLING:
            for member in (site, pair.producer):
                attribution.faults.pop(member, None)
                attribution.scores[member] = pair.score
            attribution.rebased |= {site, pair.producer}
        elif fault and site in attribution.faults and pair.producer in attribution.faults:
            broken.append((site, pair, fault))
        elif case.facts[pair.producer].norm in attribution.faults and pair.cancellation < 0:
            attribution.faults.pop(site, None)
    rebased_paths = {sites.path_of(site) for site in attribution.rebased}
    for site, pair, fault in broken:
        if sites.path_of(site) not in rebased_paths:
            continue
        # Both look wrong alone, as their healthy neighbours do. A rotation keeps each one's size.
        members = (pair.producer, site)
        resized = [
            member
            for member in members
            if not _keeps_size(case, member, attribution.scores[member])
        ]
        ruined = [
            member
            for member in members
            if attribution.faults[member].kind in ("dead", "non-finite")
        ]
        suspects = ruined or resized
        for member in members:
            del attribution.faults[member]
        names = " with ".join(case.naming.module(member).rpartition(".")[2] for member in members)
        if len(suspects) == 1:
            attribution.faults[suspects[0]] = fault
            attribution.scores[suspects[0]] = pair.score
        else:
            together = f"{fault.description}, in {names}, which smoothing has tied together"
            attribution.faults[sites.parent_of(site)] = ProbeFailure(fault.kind, together)


def _keeps_size(case: Case, site: str, score: ProbeScore) -> bool:
    """Whether a projection's output has the reference's norm, as it does after a rotation."""
    size = math.sqrt(max(0.0, score.error**2 + 2 * score.gain - 1))
    return abs(size - 1) <= gain_tolerance(case.expected_probe_error(site))


def _judge_medians(case: Case, attribution: Attribution) -> None:
    """Fail a projection that is somewhat high in most layers.

    A fault that is in every layer can stay under the limit for one layer in most of them.
    """
    by_path = defaultdict(list)
    for site in attribution.scores:
        if site not in attribution.rebased and case.scheme(site).bits < 16:
            by_path[sites.path_of(site)].append(site)
    for members in by_path.values():
        if len(members) <= thresholds.MOST_SEPARATE_PLACES:
            continue
        too_high = [
            site for site in members if attribution.scores[site].error > _median_limit(case, site)
        ]
        if 2 * len(too_high) > len(members):
            error = statistics.median(attribution.scores[site].error for site in too_high)
            cost = statistics.median(map(case.expected_probe_error, too_high))
            text = f"is off by {error:.0%}, where its format should cost about {cost:.1%}"
            for site in too_high:
                attribution.faults.setdefault(site, ProbeFailure("error", text))


def _judge_clipping(case: Case, probes: dict[str, Probe], attribution: Attribution) -> None:
    """Judge on real inputs the projections that only a static activation scale puts off.

    Noise reaches further than real inputs may, so a healthy scale can clip it.
    """
    for stored in case.of(ProbesRecord).stored:
        site, clipped, unclipped = stored.site, stored.score, stored.unclipped
        if site not in attribution.faults or site not in probes or not (clipped and unclipped):
            continue
        score = probes[site].score
        has_healthy_weights = unclipped.error <= _median_limit(case, site) and not failure_of(
            case, site, unclipped
        )
        if not (has_healthy_weights and clipped.error > thresholds.STORED_AGREES * score.error):
            continue
        cost = case.expected_probe_error(site)
        is_within_limit = score.real_error <= probe_limit(case.scheme(site), cost)
        if is_within_limit and score.real_gain >= 1 - thresholds.REAL_GAIN_SHIFT - cost:
            del attribution.faults[site]
        else:
            attribution.faults[site] = ProbeFailure(
                "clipped",
                f"has an input scale that is too small: real inputs are clipped, and its output is "
                f"off by {score.real_error:.0%}, where its format should cost about {cost:.1%}",
            )


def _judge_quiet_bands(case: Case, probes: list[Probe], attribution: Attribution) -> None:
    """Fail a projection that drops a band of input channels which the reference uses.

    No change of basis erases a run of columns, in a matrix that has use for all of them.
    """
    for probe in probes:
        quiet, fact = probe.quiet_band, case.facts[probe.site]
        related = (probe.site, fact.norm, fact.producer, sites.parent_of(probe.site))
        if quiet is None or any(site in attribution.faults for site in related):
            continue
        if (
            quiet.passed < thresholds.ERASED_BAND
            and quiet.least_in_reference > thresholds.USED_BAND
        ):
            if fact.producer and quiet.fed < thresholds.ERASED_BAND:
                attribution.faults[fact.producer] = ProbeFailure(
                    "erased", "has a run of rows that give nothing"
                )
            else:
                text = f"passes nothing of inputs {quiet.band[0]} to {quiet.band[1] - 1}"
                attribution.faults[probe.site] = ProbeFailure("erased", text)


def _median_limit(case: Case, site: str) -> float:
    margin = thresholds.MEDIAN_MARGIN * case.expected_probe_error(site)
    return max(thresholds.LEAST_MEDIAN_LIMIT, margin)
