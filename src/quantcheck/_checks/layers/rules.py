"""Defects that only a layer's own error shows: its projections are sound, and its output is not."""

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
    return bool(case.of(LayersRecord).own_error and case.of(LayersRecord).drift)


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
    """A setting that has `drifted` acts between the projections, so it takes the blame."""
    own = case.of(LayersRecord).own_error
    explained = {sites.group_of(site) for problem in known for site in problem.sites}
    high = [
        site
        for site, found in own.items()
        if not (
            found.median <= case.own_error_limit(site)
            and abs(found.gain - 1) <= thresholds.OWN_GAIN_SHIFT
        )
        and sites.group_of(site) not in explained
        and not _overflows(case, site)
    ]
    finest = list(dict.fromkeys(_narrowed(case, site, high) for site in high))
    defects = [_defect(case, group) for group in group_sites(case, finest, lambda _: True)]
    return [
        replace(it, blame=drifted[0].blamed, fix=drifted[0].fix) if drifted else it
        for it in defects
    ]


def _narrowed(case: Case, site: str, high: list[str]) -> str:
    """A layer's mixer or MLP, if one of them is as far off as the layer or fails by itself."""
    own = case.of(LayersRecord).own_error
    inside = [it for it in own if it.startswith(site + ".") and own[it].median >= own[site].median]
    inside = [it for it in high if it.startswith(site + ".")] or inside
    return max(inside, key=lambda it: own[it].median, default=site)


def _overflows(case: Case, site: str) -> bool:
    """The reference's stream doesn't fit float16 by here, so replaying it says nothing."""
    if case.measured.engine.dtype != "float16":
        return False
    limit = thresholds.FP16_MAX / case.basis.scale
    earlier = (
        it
        for it in case.reference_ranges.values()
        if sites.depth_of(it.site) <= sites.depth_of(site)
    )
    return any(found.absmax > limit for found in earlier)


def _defect(case: Case, group: list[str]) -> Problem:
    site = group[0]
    error, limit = case.of(LayersRecord).own_error[site].median, case.own_error_limit(site)
    gain = case.of(LayersRecord).own_error[site].gain
    size = f"off by {error:.0%} (gain {gain:.2f})" if error < 1e3 else "not finite or wildly off"
    probed = " Its projections and norms are sound." * (case.measured.checks.get("probes") == RAN)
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
