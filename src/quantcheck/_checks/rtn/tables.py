"""The report's account of the RTN baseline: its parts, and where QUANT errs by more."""

from collections import defaultdict

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import Scheme
from quantcheck._checks.case import Case
from quantcheck._checks.probes.attribution import attribute
from quantcheck._checks.rtn.baseline import Baseline, baseline_of
from quantcheck._checks.rtn.formats import W4A16
from quantcheck._schema import report, sites

_MOST_SOURCES, _MOST_LAYERS, _LEAST_SHARE = 3, 3, 0.25


def rtn_table(case: Case, kl: float, kl_rtn: float, p_above: float | None) -> report.Rtn:
    baseline = baseline_of(case)
    if baseline.reason:
        return report.Rtn(reason=baseline.reason)
    total = sum(baseline.parts.values()) or 1.0
    return report.Rtn(
        scheme=str(Scheme(W4A16)) if baseline.is_w4a16 else None,
        by_part={part: kl_rtn * own / total for part, own in baseline.parts.items()},
        p_above=p_above,
        excess=[]
        if baseline.is_w4a16
        else _excess(case, baseline, total * (kl / (kl_rtn or 1.0) - 1)),
    )


def _excess(case: Case, baseline: Baseline, whole: float) -> list[report.Excess]:
    """Return the kinds of projection that err by more than RTN on real inputs, costliest first.

    None is named unless they account for a fair share of the `whole` excess.
    """
    scores = attribute(case).scores
    # By a site's path within its layer, and then by site: its KL under RTN, and in QUANT.
    by_role: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for site, cost in baseline.projections.items():
        if site in scores and cost.squared_error and scores[site].real_error < float("inf"):
            ratio = scores[site].real_error ** 2 / cost.squared_error
            by_role[sites.path_of(site)][site] = cost.kl, cost.kl * ratio
    found = []
    for costs in by_role.values():
        rtn, own = map(sum, zip(*costs.values(), strict=True))
        if rtn and own > thresholds.KL_OVER_RTN[0] * rtn:
            worst = sorted(costs, key=lambda site: costs[site][0] - costs[site][1])
            modules = list(map(case.naming.module, worst[:_MOST_LAYERS]))
            name = modules[0].rpartition(".")[2]
            found.append((rtn - own, report.Excess(name=name, ratio=own / rtn, modules=modules)))
    named = sorted(found, key=lambda pair: pair[0])[:_MOST_SOURCES]
    is_enough = -sum(added for added, _ in named) >= _LEAST_SHARE * whole
    return [excess for _, excess in named] if is_enough else []
