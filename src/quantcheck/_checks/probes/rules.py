"""Findings from the probes, and whether the two models' bases could be aligned."""

import statistics
from collections import defaultdict

from quantcheck import _thresholds as thresholds
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.config.rules import config_drift, with_epsilon_blamed
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits.budget import default_budget
from quantcheck._checks.logits.tables import pooled_logits
from quantcheck._checks.probes.attribution import Attribution, attribute
from quantcheck._checks.probes.defects import embedding_fault, module_defects
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._schema import report, sites
from quantcheck._schema.measurements import skipped
from quantcheck._schema.problems import Problem


def was_measured(case: Case) -> bool:
    record = case.of(ProbesRecord)
    return bool(record.basis and record.probes)


def defects(case: Case, earlier: list[Problem]) -> list[Problem]:
    if not is_aligned(case):
        return []
    return with_epsilon_blamed(module_defects(case, attribute(case)), config_drift(case))


def assess(case: Case, defects: list[Problem]) -> Assessment:
    if reason := unexplained_basis(case):
        return Assessment(checks=dict.fromkeys(("probes", "layers"), skipped(reason)))
    return Assessment(_basis_notice(case, attribute(case)))


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    basis = case.basis.kind if case.manifest else None
    return Assessment(tables={"modules": _module_rows(case, attribute(case))}, run={"basis": basis})


def is_aligned(case: Case) -> bool:
    """Whether QUANT's basis was matched to the reference's. If not, no probe or replay counts."""
    return unexplained_basis(case) is None


@once_per_case
def unexplained_basis(case: Case) -> str | None:
    """Why the probes can't be believed, if the model works although they say that it can't."""
    attribution = attribute(case)
    if not (attribution.scores and _is_kl_sane(case)):
        return None
    wrong = [site for site, fault in attribution.faults.items() if fault.kind != "non-finite"]
    wild = [
        site
        for site in wrong
        if site in attribution.scores and attribution.scores[site].error > thresholds.WILD_ERROR
    ]
    if embedding_fault(case) and 2 * len(wild) > len(attribution.scores):
        return "QUANT keeps its residual stream in a basis that could not be aligned"
    # Factors moved between siblings, such as q and k, leave their sublayer's output as it was.
    siblings = defaultdict(list)
    for site in set(wrong) & set(attribution.scores):
        siblings[sites.parent_of(site)].append(attribution.scores[site].error)
    own = case.of(LayersRecord).own_error
    cancelled = {
        sites.layer_of(parent)
        for parent, errors in siblings.items()
        if len(errors) > 1
        and parent in own
        and own[parent].median < thresholds.CANCELLED_SHARE * min(max(errors), 1.0)
    }
    layers = {sites.layer_of(site) for site in attribution.scores} - {None}
    if len(cancelled) > max(1, len(layers) / 2):
        return "projections differ from the reference in a way that cancels, and was not aligned"
    return None


def _is_kl_sane(case: Case) -> bool:
    """Whether mean KL is under the default budget at which a run fails."""
    logits = pooled_logits(case)
    if logits is None or logits.kl_mean is None:
        return False
    return logits.kl_mean <= default_budget(case.bits, logits)[1]


def _basis_notice(case: Case, attribution: Attribution) -> list[Problem]:
    """Return a note if QUANT is smoothed, rescaled or rotated."""
    moved = {site for site in attribution.rebased if sites.layer_of(site) is not None}
    record = case.of(ProbesRecord)
    projections = {probe.site: probe.score.error for probe in record.probes}
    norms = {norm.site: norm.error for norm in record.norms}
    changes = [error for site, error in (norms | projections).items() if site in moved]
    kind: str = case.basis.kind
    if kind == "same":
        # Tuned rounding also makes errors cancel a little, with no change of basis.
        if not changes or statistics.median(changes) < 2 * max(
            map(case.expected_probe_error, projections)
        ):
            return []
        kind = "smoothed"
    message = f"QUANT is {kind}. That is healthy, and it was aligned with the reference first."
    return [Problem("basis-changed", message, "", severity="info", evidence={"basis": kind})]


def _module_rows(case: Case, attribution: Attribution) -> list[report.Module]:
    return [
        report.Module(
            layer=sites.layer_of(site),
            module=case.naming.module(site),
            scheme=str(case.scheme(site)),
            error=score.error,
            expected_error=case.expected_probe_error(site),
            gain=score.gain,
        )
        for site, score in attribution.scores.items()
    ]
