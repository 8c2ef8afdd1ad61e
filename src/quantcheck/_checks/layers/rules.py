"""Defects that only a layer's own error shows: its projections are healthy, its output is not."""

from dataclasses import replace

from quantcheck import _thresholds as thresholds
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.config.rules import config_drift
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.grouping import extent, group_sites
from quantcheck._checks.layers import tables
from quantcheck._checks.layers.loss_sources import loss_sources
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.probes.attribution import attribute
from quantcheck._checks.probes.rules import is_aligned
from quantcheck._schema import sites
from quantcheck._schema.measurements import RAN
from quantcheck._schema.problems import Problem


def was_measured(case: Case) -> bool:
    record = case.of(LayersRecord)
    return bool(record.own_error and record.drift)


def defects(case: Case, earlier: list[Problem]) -> list[Problem]:
    return layer_defects(case, earlier, config_drift(case)) if is_aligned(case) else []


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    is_loss = is_aligned(case) and not any(problem.blamed for problem in so_far.problems)
    rows = {
        "layers": tables.layers(case),
        "ends": tables.ends(case, attribute(case)),
        "replays": tables.replays(case),
        "traces": tables.traces(case),
    }
    return Assessment(loss_sources(case) if is_loss else [], tables=rows)


def layer_defects(case: Case, known: list[Problem], drifted: list[Problem]) -> list[Problem]:
    """Report the layers with too much own error that no `known` defect explains.

    A setting that has `drifted` acts between the projections, so it takes the blame.
    """
    own = case.of(LayersRecord).own_error
    explained = {sites.group_of(site) for problem in known for site in problem.sites}
    high = [
        site
        for site, error in own.items()
        if not (
            error.median <= case.own_error_limit(site)
            and abs(error.gain - 1) <= thresholds.OWN_GAIN_SHIFT
        )
        and sites.group_of(site) not in explained
        and not _overflows(case, site)
    ]
    finest = list(dict.fromkeys(_narrowed(case, site, high) for site in high))
    defects = [_defect(case, group) for group in group_sites(case, finest, lambda _: True)]
    return [
        replace(defect, blame=drifted[0].blamed, fix=drifted[0].fix) if drifted else defect
        for defect in defects
    ]


def _narrowed(case: Case, site: str, high: list[str]) -> str:
    """Narrow a layer to its attention or MLP, if that is as far off or fails by itself."""
    own = case.of(LayersRecord).own_error
    inside = [
        inner
        for inner in own
        if inner.startswith(site + ".") and own[inner].median >= own[site].median
    ]
    inside = [inner for inner in high if inner.startswith(site + ".")] or inside
    return max(inside, key=lambda inner: own[inner].median, default=site)


def _overflows(case: Case, site: str) -> bool:
    """Whether the reference's residual stream overflows float16 by here, which voids a replay."""
    if case.measured.engine.dtype != "float16":
        return False
    limit = thresholds.FP16_MAX / case.basis.scale
    earlier = (
        peak
        for peak in case.reference_ranges.values()
        if sites.depth_of(peak.site) <= sites.depth_of(site)
    )
    return any(peak.absmax > limit for peak in earlier)


def _defect(case: Case, group: list[str]) -> Problem:
    site = group[0]
    own = case.of(LayersRecord).own_error[site]
    error, gain, limit = own.median, own.gain, case.own_error_limit(site)
    size = f"off by {error:.0%} (gain {gain:.2f})" if error < 1e3 else "not finite or wildly off"
    was_probed = case.measured.checks.get("probes") == RAN
    probed = " Its projections and norms are healthy." if was_probed else ""
    return Problem(
        "layer-diverges",
        f"Given the reference's input, its output is {size}, which its format does not "
        f"explain.{probed}{extent(group)}",
        "Look at what lies between its projections: rotary settings, the activation function, "
        "norm epsilon and the KV cache.",
        sites=tuple(group),
        blame="unknown",
        evidence={"own_error": error, "limit": limit},
    )
