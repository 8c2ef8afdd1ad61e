"""The files' verdicts beside an engine's run, whose probes may have seen the same faults."""

from dataclasses import replace

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.moe.records import MoERecord
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.weights.faults import Verdicts, judge_weights
from quantcheck._checks.weights.records import Comparison, Matrix
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem

_PLACE = ("rows", "columns")


@once_per_case
def verdicts_of(case: Case) -> Verdicts:
    """What both models' files show. It is empty if they were not compared."""
    comparison, limit = case.common.of(Comparison), thresholds.MISREAD_ERROR
    probes, experts = case.of(ProbesRecord).probes, case.of(MoERecord).expert_probes
    errors = {case.naming.exact(probe.site): probe.score.error for probe in probes}
    working = {
        matrix.site
        for matrix in comparison.matrices
        if errors.get(matrix.module, limit) < limit
        or ((expert := experts.get(sites.parent_of(matrix.site))) and expert.median < limit)
    }
    return judge_weights(comparison, working)


@once_per_case
def healthy_experts(case: Case) -> set[str]:
    """The sites of the routed experts whose stored projections were judged, with no fault."""
    verdicts = verdicts_of(case)
    judged = {sites.parent_of(matrix.site) for matrix in verdicts.judged}
    faulty = {sites.parent_of(fault.matrix.site) for fault in verdicts.faults if fault.is_defect}
    return {site for site in judged - faulty if sites.expert_of(site)}


def judged_tensors(case: Case) -> set[str]:
    """The tensors that were held to the reference's, and are not simply equal to them."""
    comparison, verdicts = case.common.of(Comparison), verdicts_of(case)
    names = {name for matrix in verdicts.judged for name in matrix.tensors}
    names |= {*comparison.matching, *(tensor.name for tensor in verdicts.changed)}
    return names - {*comparison.unchanged}


def merged(case: Case, problems: list[Problem], probed: list[Problem]) -> list[Problem]:
    """Return one finding for each cause that the files show, which the probes may show too.

    A probe's finding stands, with what the files add to it, unless theirs is wider, is at a finer
    place, or names the cause.
    """
    matrices = {matrix.site: matrix for matrix in case.common.of(Comparison).matrices}
    found: list[Problem] = []
    replaced: set[Problem] = set()
    for problem in problems:
        by_group = _by_group(problem.sites)
        # By a probe's site: the problem's sites that it has measured.
        seen_at = {
            probe_site: {
                site
                for site in by_group.get(sites.group_of(probe_site), by_group.get(None, []))
                if _is_at(case, site, matrices.get(site), probe_site)
            }
            for other in probed
            for probe_site in other.sites
        }
        related = [other for other in probed if any(map(seen_at.get, other.sites))]
        first, is_wider = problem.sites[0], set().union(*seen_at.values()) != set(problem.sites)
        # A probe sees a whole expert, and blames the norm for the one reader that it can run.
        is_finer = any(sites.expert_of(site) for other in related for site in other.sites) or (
            first in matrices and matrices[first].is_uncompensated and first not in seen_at
        )
        if is_wider or is_finer or problem.code == "not-from-reference":
            within = [other for other in related if all(map(seen_at.get, other.sites))]
            found.append(replace(problem, replaces=tuple(within)))
            replaced.update(within)
        elif related[0] not in replaced and first in seen_at[related[0].sites[0]]:
            found.append(_with_the_files(related[0], problem))
            replaced.add(related[0])
    return found


def _is_at(case: Case, site: str, matrix: Matrix | None, probe_site: str) -> bool:
    """Whether a fault at a site, or in its matrix, would show in the probe of another."""
    if sites.expert_of(site) or sites.expert_of(probe_site):
        return sites.is_within(site, probe_site) or probe_site in _norms_before(case, site)
    if site == sites.EMBEDDING and probe_site == sites.LM_HEAD:
        return not case.naming.tensors(probe_site)
    module = case.naming.module
    tied = (matrix.norm, matrix.partner and module(matrix.partner)) if matrix else ()
    return module(probe_site) in tied or sites.is_within(module(site), module(probe_site))


def _by_group(own: tuple[str, ...]) -> dict[str | None, list[str]]:
    """Sites by their layer or block. Those at the model's ends are under None."""
    found: dict[str | None, list[str]] = {}
    for site in own:
        is_in_a_layer = sites.layer_of(site) is not None or sites.is_auxiliary(site)
        found.setdefault(sites.group_of(site) if is_in_a_layer else None, []).append(site)
    return found


def _norms_before(case: Case, site: str) -> list[str | None]:
    blocks = case.manifest.mixtures if case.manifest else []
    return [block.norm for block in blocks if sites.is_within(site, block.site)]


def _with_the_files(probed: Problem, from_files: Problem) -> Problem:
    """A probe's finding, blamed on the weights, and with the place that the files give."""
    place = {key: from_files.evidence[key] for key in _PLACE if from_files.evidence.get(key)}
    text = from_files.message.partition(" It affects ")[0]
    added = f" In the files, {text[0].lower()}{text[1:]}" if place else ""
    return replace(
        probed,
        message=probed.message + added,
        evidence=probed.evidence | place,
        blame="weights",
        replaces=(probed,),
    )
