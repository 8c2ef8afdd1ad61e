"""Each of QUANT's tensors is measured, unchanged or uncovered."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.naming import CACHE_SCALE, Naming
from quantcheck._checkpoint.schemes import UNKNOWN
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.moe.records import MoERecord
from quantcheck._checks.probes.attribution import attribute
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.probes.rules import is_aligned
from quantcheck._checks.profiles.auxiliary import measured_tensors
from quantcheck._checks.profiles.records import TensorChanges
from quantcheck._checks.profiles.rules import damaged
from quantcheck._checks.scales.rules import untested
from quantcheck._checks.weights.in_run import judged_tensors
from quantcheck._checks.weights.records import Comparison
from quantcheck._schema import sites
from quantcheck._schema.measurements import RAN, CheckResult, Checks, skipped
from quantcheck._schema.report import Coverage, Uncovered
from quantcheck._wording import some

_MOST_NAMED = 3
# A module may hold more than its product uses, as a router holds its expert-selection bias.
_USED_BY_A_PROBE = re.compile(r"(\.bias|(weight|scale|zero|g_idx)[^.]*)$")


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    if case.manifest is None:
        return Assessment()
    coverage = _coverage(case, so_far.checks)
    return Assessment(checks={"coverage": _result(coverage)}, tables={"coverage": coverage})


def unmeasured(case: Case) -> list[str]:
    """Return the tensors whose module was not compared with the reference's."""
    if not is_aligned(case):
        return _tensors_outside(case.inventory.tensors, case.naming, [])
    # Right files don't show that the engine loads and runs a projection of the decoder rightly.
    decoder = [site for site in case.facts if not sites.is_auxiliary(site)]
    judged = _tensors_outside(judged_tensors(case), case.naming, decoder)
    from_files = {*damaged(case, attribute(case)), *measured_tensors(case), *judged}
    # KV cache scales have no counterpart in the reference, and show in their layer's own error.
    replayed = set(map(case.naming.exact, case.of(LayersRecord).own_error))
    unprobed = [
        name
        for name in _tensors_outside(case.inventory.tensors, case.naming, _probed_sites(case))
        if name not in from_files
        and not (CACHE_SCALE.search(name) and replayed.intersection(_modules_above(name)))
    ]
    return list(dict.fromkeys([*unprobed, *untested(case)]))


def _tensors_outside(tensors: Iterable[str], naming: Naming, held: Iterable[str]) -> list[str]:
    """Return the tensors that a probe of none of these sites would use."""
    modules = set(map(naming.exact, held))

    def is_covered(name: str) -> bool:
        part = expert_part(name)
        if part and part.expert is None and part.leaf == "bias":
            # An expert's outputs are too coarse a measure of it.
            return False
        if part and part.fused_name in modules:
            return True
        is_used = _USED_BY_A_PROBE.search(name)
        return bool(is_used and modules.intersection(_modules_above(name)))

    return [name for name in tensors if not is_covered(name)]


def _probed_sites(case: Case) -> list[str]:
    """Return the sites whose probes could be judged: projections, experts, norms, the embedding."""
    record = case.of(ProbesRecord)
    if not record.basis:
        return []
    probed = [
        sites.EMBEDDING,
        *(probe.site for probe in record.probes),
        *case.of(MoERecord).expert_probes,
    ]
    # Parts that are stored as one tensor count only together.
    absent = {case.naming.whole(site) for site in case.facts.keys() - set(probed)}
    judged = [
        site
        for site in probed
        if case.naming.whole(site) not in absent and case.scheme(site) != UNKNOWN
    ]
    return [*judged, *(norm.site for norm in record.norms)]


def _coverage(case: Case, checks: Checks) -> Coverage:
    left = unmeasured(case)
    same = {*case.common.of(Comparison).unchanged, *case.common.of(TensorChanges).unchanged}
    unprobed = {
        case.naming.exact(site): why for site, why in case.of(ProbesRecord).unprobed.items()
    }
    unprobed |= dict.fromkeys(
        (name.rpartition(".")[0] for name in untested(case)),
        "this device's kernel ignores its activation scale, and no replay reached that",
    )
    by_reason = defaultdict(list)
    for name in (name for name in left if name not in same):
        module = name.rpartition(".")[0] or name
        by_reason[unprobed.get(module) or _reason(case, checks, name)].append(module)
    return Coverage(
        tensors=len(case.inventory.tensors),
        measured=len(case.inventory.tensors) - len(left),
        unchanged=len(same.intersection(left)),
        uncovered=[
            Uncovered(modules=sorted(set(modules)), tensors=len(modules), reason=reason)
            for reason, modules in by_reason.items()
        ],
    )


def _result(coverage: Coverage) -> CheckResult:
    if not coverage.uncovered:
        return RAN
    places = "; ".join(
        f"{some(part.modules, _MOST_NAMED)} ({part.reason})"
        for part in coverage.uncovered[:_MOST_NAMED]
    )
    return skipped(f"neither measured nor known to equal the reference's: {places}")


def _reason(case: Case, checks: Checks, name: str) -> str:
    """Return why a tensor is uncovered."""
    if part := case.naming.part_of(name):
        return f"no probe reaches it in {part}, and the files alone don't show it to be healthy"
    schemes = case.inventory.schemes
    if case.online_scheme == UNKNOWN or any(
        schemes.get(module) == UNKNOWN for module in _modules_above(name)
    ):
        return "its format is unknown, so nothing says what error is healthy"
    check = "experts" if expert_part(name) else "probes"
    return "no probe reaches it" if checks.get(check) == RAN else f"`{check}` did not run"


def _modules_above(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name
