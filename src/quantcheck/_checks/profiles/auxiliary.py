"""Auxiliary modules that no prompt ran, such as an MTP head, judged from the files."""

from collections import defaultdict

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.schemes import UNKNOWN
from quantcheck._checks.case import Case
from quantcheck._checks.grouping import extent, group_sites
from quantcheck._checks.moe.faults import failure_in_files
from quantcheck._checks.probes.defects import FIXES
from quantcheck._checks.probes.failures import ProbeFailure
from quantcheck._checks.profiles.records import ProfilesRecord, TensorChanges
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem


def auxiliary_defects(case: Case) -> list[Problem]:
    """Report the auxiliary projections whose dequantized weights differ from the reference's."""
    left_out = unaligned(case)
    faults = {
        site: fault for site, fault in _faults(case).items() if sites.group_of(site) not in left_out
    }

    def defect(group: list[str]) -> Problem:
        site, fault = group[0], faults[group[0]]
        # Where experts are stacked, the module's name does not say which it is.
        which = site.partition(".experts.")[2] if case.naming.exact(site) is None else None
        return Problem(
            "non-finite" if fault.kind == "non-finite" else "layer-diverges",
            f"Dequantized from the files, {f'expert {which}' if which else 'it'} "
            f"{fault.description}.{extent(group)}",
            FIXES[fault.kind],
            sites=tuple(group),
            blame="weights",
            evidence={"fault": fault.kind}
            | case.of(ProfilesRecord).auxiliary[site].score.model_dump(),
        )

    return list(
        map(defect, group_sites(case, list(faults), lambda site: faults[site].kind == "dead"))
    )


def measured_tensors(case: Case) -> set[str]:
    """Return the auxiliary tensors that could be judged from the files."""
    left_out = unaligned(case)
    return {
        name
        for site, stored in case.of(ProfilesRecord).auxiliary.items()
        if sites.group_of(site) not in left_out and case.scheme(site) != UNKNOWN
        for name in stored.tensors
    }


def unaligned(case: Case) -> set[str]:
    """The groups that differ in a way that a change of basis could explain.

    Files don't say which projections read a norm, so smoothing can't be told from two faults.
    """
    kinds = defaultdict(set)
    for site in _faults(case):
        kinds[sites.group_of(site)].add("projection")
    for name, change in case.common.of(TensorChanges).changed.items():
        site, axes = case.naming.site(name), len(case.inventory.tensors[name].shape)
        if (
            sites.is_auxiliary(site)
            and change > thresholds.TENSOR_DRIFT
            and name.endswith("weight")
        ):
            kinds[sites.group_of(site)].add({1: "norm", 2: "projection"}.get(axes, "other"))
    is_rotated = case.basis.kind != "same"
    return {
        group
        for group, changed in kinds.items()
        if {"norm", "projection"} <= changed
        or (is_rotated and (group.startswith(sites.TAIL) or not sites.block_of(group)))
    }


def _faults(case: Case) -> dict[str, ProbeFailure]:
    return {
        site: fault
        for site, stored in case.of(ProfilesRecord).auxiliary.items()
        if case.scheme(site) != UNKNOWN and (fault := failure_in_files(case, site, stored.score))
    }
