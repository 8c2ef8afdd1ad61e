"""Which module a failed probe is down to, once healthy changes of basis are set aside."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from quantcheck import _thresholds as thresholds
from quantcheck._checks import expected_error as expected
from quantcheck._checks.case import Case, once_per_case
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
    probes = {probe.site: probe for probe in case.of(ProbesRecord).probes}
    found = Attribution(scores={site: probe.score for site, probe in probes.items()})
    for change in case.of(ProbesRecord).norms:
        readers = [it for site, it in probes.items() if case.facts[site].norm == change.site]
        _judge_norm(case, change, readers, found)
    blamed_norms = set(found.faults)
    for site, score in found.scores.items():
        fault = failure_of(case, site, score)
        # In a smoothed checkpoint, no probe gets past a bad norm.
        is_echo = case.facts[site].norm in blamed_norms and score is probes[site].score
        if fault and not is_echo:
            found.faults.setdefault(site, fault)
    _judge_pairs(case, list(probes.values()), found)
    _judge_medians(case, found)
    _judge_clipping(case, probes, found)
    _judge_quiet_bands(case, list(probes.values()), found)
    return found


def failure_of(
    case: Case, site: str, score: ProbeScore, producer: str | None = None
) -> ProbeFailure | None:
    both = [site] if producer is None else [site, producer]
    errors = [case.expected_probe_error(it) for it in both]
    limits = map(expected.probe_limit, (case.scheme(it) for it in both), errors)
    can_clip = producer is None and any("input" in name for name in case.naming.tensors(site))
    rounds = any(case.scheme(it).activations.bits < 16 for it in both)
    return find_failure(
        score, Allowance(math.hypot(*errors), math.hypot(*limits), rounds, can_clip)
    )


def _judge_norm(case: Case, change: NormChange, readers: list[Probe], found: Attribution) -> None:
    if not readers:
        # The experts read this one, and their probes go through it.
        mixtures = case.manifest.mixtures if case.manifest else []
        if not change.error <= thresholds.NORM_CHANGE and change.site not in (
            m.norm for m in mixtures
        ):
            found.faults[change.site] = norm_fault(change)
        return
    plain = {it.site: it.without_norm for it in readers if it.without_norm is not None}
    if not plain:
        return
    failing = [it.site for it in readers if failure_of(case, it.site, it.score)]
    # These readers still expect the reference's norm.
    left_behind = [
        site
        for site, score in plain.items()
        if not failure_of(case, site, score) and not found.scores[site].error <= score.error
    ]
    moved = not change.error <= thresholds.NORM_CHANGE
    if 2 * len(left_behind) > len(readers):
        if moved or set(failing) & set(left_behind):
            found.faults[change.site] = norm_fault(change)
        found.scores |= plain
    elif moved and len(failing) == len(readers) and not _all_dead_or_broken(readers, change):
        found.faults[change.site] = norm_fault(change)
    else:
        found.rebased.add(change.site)
        norm = case.naming.module(change.site)
        for site in set(failing) & set(left_behind):
            found.faults[site] = ProbeFailure("uncompensated", f"was not rescaled when {norm} was")


def _all_dead_or_broken(readers: list[Probe], change: NormChange) -> bool:
    """Readers that give nothing or NaN behind a sound-looking norm are at fault themselves."""
    looks_sound = math.isfinite(change.error) and change.gain != 0
    return looks_sound and all(not abs(reader.score.gain) > 0 for reader in readers)


def norm_fault(change: NormChange) -> ProbeFailure:
    if not math.isfinite(change.error):
        return ProbeFailure("non-finite", "has weights that are NaN or infinite")
    if math.isclose(change.error, abs(change.gain - 1), rel_tol=0.05):
        return ProbeFailure("norm", f"is scaled by {change.gain:.3g}, and nothing makes up for it")
    return ProbeFailure("norm", f"is off by {change.error:.0%}, and nothing makes up for it")


def _judge_pairs(case: Case, probes: list[Probe], found: Attribution) -> None:
    pairs = [(probe.site, probe.pair) for probe in probes if probe.pair]
    broken = []
    for site, pair in pairs:
        fault = failure_of(case, site, pair.score, pair.producer)
        if fault is None and pair.cancellation < thresholds.CANCELLING:
            for member in (site, pair.producer):
                found.faults.pop(member, None)
                found.scores[member] = pair.score
            found.rebased |= {site, pair.producer}
        elif fault and site in found.faults and pair.producer in found.faults:
            broken.append((site, pair, fault))
        elif case.facts[pair.producer].norm in found.faults and pair.cancellation < 0:
            found.faults.pop(site, None)
    rebased_paths = {sites.path_of(site) for site in found.rebased}
    for site, pair, fault in broken:
        if sites.path_of(site) not in rebased_paths:
            continue
        # Both look wrong alone, as their healthy neighbours do. A rotation keeps each one's size.
        members = (pair.producer, site)
        resized = [it for it in members if not _keeps_size(case, it, found.scores[it])]
        ruined = [it for it in members if found.faults[it].kind in ("dead", "non-finite")]
        suspects = ruined or resized
        for member in members:
            del found.faults[member]
        names = " with ".join(case.naming.module(it).rpartition(".")[2] for it in members)
        if len(suspects) == 1:
            found.faults[suspects[0]] = fault
            found.scores[suspects[0]] = pair.score
        else:
            together = f"{fault.description}, in {names}, which smoothing has tied together"
            found.faults[sites.parent_of(site)] = ProbeFailure(fault.kind, together)


def _keeps_size(case: Case, site: str, score: ProbeScore) -> bool:
    size = math.sqrt(max(0.0, score.error**2 + 2 * score.gain - 1))
    return abs(size - 1) <= gain_tolerance(case.expected_probe_error(site))


def _judge_medians(case: Case, found: Attribution) -> None:
    """A fault that is in every layer can stay under the limit for one layer in most of them."""
    by_path = defaultdict(list)
    for site in found.scores:
        if site not in found.rebased and case.scheme(site).bits < 16:
            by_path[sites.path_of(site)].append(site)
    for members in by_path.values():
        if len(members) <= thresholds.MOST_SEPARATE_PLACES:
            continue
        too_high = [
            site for site in members if found.scores[site].error > _median_limit(case, site)
        ]
        if 2 * len(too_high) > len(members):
            error = statistics.median(found.scores[site].error for site in too_high)
            cost = statistics.median(map(case.expected_probe_error, too_high))
            text = f"is off by {error:.0%}, where its format should cost about {cost:.1%}"
            for site in too_high:
                found.faults.setdefault(site, ProbeFailure("error", text))


def _judge_clipping(case: Case, probes: dict[str, Probe], found: Attribution) -> None:
    """Where only a static activation scale puts a projection off, its real inputs decide.

    Noise reaches further than real inputs may, so a healthy scale can clip it.
    """
    for stored in case.of(ProbesRecord).stored:
        site, clipped, unclipped = stored.site, stored.score, stored.unclipped
        if site not in found.faults or site not in probes or not (clipped and unclipped):
            continue
        score = probes[site].score
        has_healthy_weights = unclipped.error <= _median_limit(case, site) and not failure_of(
            case, site, unclipped
        )
        if not (has_healthy_weights and clipped.error > thresholds.STORED_AGREES * score.error):
            continue
        cost = case.expected_probe_error(site)
        is_within_limit = score.real_error <= expected.probe_limit(case.scheme(site), cost)
        if is_within_limit and score.real_gain >= 1 - thresholds.REAL_GAIN_SHIFT - cost:
            del found.faults[site]
        else:
            found.faults[site] = ProbeFailure(
                "clipped",
                f"has an input scale that is too small: real inputs are clipped, and its output is "
                f"off by {score.real_error:.0%}, where its format should cost about {cost:.1%}",
            )


def _judge_quiet_bands(case: Case, probes: list[Probe], found: Attribution) -> None:
    """No change of basis erases a run of columns, in a matrix that has use for all of them."""
    for probe in probes:
        quiet, fact = probe.quiet_band, case.facts[probe.site]
        related = (probe.site, fact.norm, fact.producer, sites.parent_of(probe.site))
        if quiet is None or any(site in found.faults for site in related):
            continue
        if (
            quiet.passed < thresholds.ERASED_BAND
            and quiet.least_in_reference > thresholds.USED_BAND
        ):
            if fact.producer and quiet.fed < thresholds.ERASED_BAND:
                found.faults[fact.producer] = ProbeFailure(
                    "erased", "has a run of rows that give nothing"
                )
            else:
                text = f"passes nothing of inputs {quiet.band[0]} to {quiet.band[1] - 1}"
                found.faults[probe.site] = ProbeFailure("erased", text)


def _median_limit(case: Case, site: str) -> float:
    margin = thresholds.MEDIAN_MARGIN * case.expected_probe_error(site)
    return max(thresholds.LEAST_MEDIAN_LIMIT, margin)
