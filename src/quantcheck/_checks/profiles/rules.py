"""Tensors that no probe reaches, such as sinks and a Mamba's decay, judged from the files."""

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._checks.grouping import extent, group_sites, layer_or_block
from quantcheck._checks.probes.attribution import Attribution, attribute
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.probes.rules import is_aligned
from quantcheck._checks.profiles.auxiliary import auxiliary_defects, unaligned
from quantcheck._checks.profiles.records import TensorChanges
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem


def defects(case: Case, earlier: list[Problem]) -> list[Problem]:
    if not is_aligned(case):
        return []
    return [*auxiliary_defects(case), *unreached_defects(case, attribute(case))]


def damaged(case: Case, attribution: Attribution) -> dict[str, float]:
    """Return the relative change of each tensor that no smoothing or rotation explains."""
    probes = case.of(ProbesRecord)
    if probes.basis is None or probes.basis.kind != "same":
        return {}
    moved = (norm.site for norm in probes.norms if not norm.error < thresholds.SAME_NORM)
    rebased = set(map(layer_or_block, (*moved, *attribution.rebased))) | unaligned(case)
    return {
        name: change
        for name, change in case.common.of(TensorChanges).changed.items()
        if change > thresholds.TENSOR_DRIFT
        and layer_or_block(case.naming.site(name)) not in rebased
    }


def unreached_defects(case: Case, attribution: Attribution) -> list[Problem]:
    """Report the damaged tensors that no probe reaches."""
    changes = damaged(case, attribution)
    names = {case.naming.site(name): name for name in changes}

    def defect(group: list[str]) -> Problem:
        first = names[group[0]]
        return Problem(
            "layer-diverges",
            f"Its {first.rpartition('.')[2]} differs from the reference's by {changes[first]:.0%}, "
            f"and nothing makes up for it.{extent(group)}",
            "Copy that tensor from the reference, or export again.",
            modules=tuple(dict.fromkeys(names[site].rpartition(".")[0] for site in group)),
            sites=tuple(dict.fromkeys(map(sites.parent_of, group))),
            blame="weights",
            evidence={"fault": "changed", "tensor": first, "error": changes[first]},
        )

    return list(map(defect, group_sites(case, list(names), lambda _: True)))
