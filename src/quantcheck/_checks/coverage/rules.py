"""Each of QUANT's tensors is measured, unchanged or uncovered."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.naming import CACHE_SCALE, Naming
from quantcheck._checkpoint.schemes import UNKNOWN
from quantcheck._checks.weights import auxiliary as side_files
from quantcheck._checks.weights.rules import damaged
from quantcheck._judge.diagnosis import Diagnosis
from quantcheck._schema import sites
from quantcheck._schema.measurements import RAN, CheckResult, skipped
from quantcheck._schema.report import Coverage, Uncovered
from quantcheck._wording import some

_MOST_NAMED = 3
# A module may hold more than its product uses, as a router does its bias for choosing.
_USED_BY_A_PROBE = re.compile(r"(\.bias|(weight|scale|zero|g_idx)[^.]*)$")


def unmeasured(diagnosis: Diagnosis) -> list[str]:
    """The tensors whose module was not held to the reference's."""
    case, measured = diagnosis.case, diagnosis.case.measured
    held: list[str] = []
    if diagnosis.is_aligned and measured.basis:
        probed = [sites.EMBEDDING, *(it.site for it in measured.probes), *measured.expert_probes]
        # Parts that are stored as one tensor count only together.
        absent = {case.naming.whole(site) for site in case.facts.keys() - set(probed)}
        probed = [site for site in probed if case.naming.whole(site) not in absent]
        held = [site for site in probed if case.scheme(site) != UNKNOWN]
        held += [it.site for it in measured.norms]
    # A cache's scales have no like in the reference, and show in their layer's own error.
    replayed = set(map(case.naming.exact, measured.own_error if diagnosis.is_aligned else ()))
    judged: set[str] = set()
    if diagnosis.is_aligned:
        judged = {*damaged(case, diagnosis.attribution), *side_files.measured_tensors(case)}
    return [
        name
        for name in outside(case.inventory.tensors, case.naming, held)
        if name not in judged
        and not (CACHE_SCALE.search(name) and replayed.intersection(_modules_above(name)))
    ]


def outside(tensors: Iterable[str], naming: Naming, held: Iterable[str]) -> list[str]:
    """The tensors that are in none of these sites."""
    modules = set(map(naming.exact, held))

    def is_held(name: str) -> bool:
        part = expert_part(name)
        if part and part.expert is None and part.leaf == "bias":
            # An expert's answers are too coarse a measure of it.
            return False
        if part and part.unit in modules:
            return True
        is_used = _USED_BY_A_PROBE.search(name)
        return bool(is_used and modules.intersection(_modules_above(name)))

    return [name for name in tensors if not is_held(name)]


def coverage(diagnosis: Diagnosis, unchanged: Collection[str]) -> Coverage:
    left, same = unmeasured(diagnosis), set(unchanged)
    case = diagnosis.case
    unprobed = {case.naming.exact(site): why for site, why in case.measured.unprobed.items()}
    by_reason = defaultdict(list)
    for name in (it for it in left if it not in same):
        module = name.rpartition(".")[0] or name
        by_reason[unprobed.get(module) or _reason(diagnosis, name)].append(module)
    return Coverage(
        tensors=len(case.inventory.tensors),
        measured=len(case.inventory.tensors) - len(left),
        unchanged=len(same.intersection(left)),
        uncovered=[
            Uncovered(modules=sorted(set(modules)), tensors=len(modules), reason=reason)
            for reason, modules in by_reason.items()
        ],
    )


def result(found: Coverage) -> CheckResult:

    if not found.uncovered:
        return RAN
    places = "; ".join(
        f"{some(it.modules, _MOST_NAMED)} ({it.reason})" for it in found.uncovered[:_MOST_NAMED]
    )
    return skipped(f"neither measured nor known to equal the reference's: {places}")


def _reason(diagnosis: Diagnosis, name: str) -> str:
    case = diagnosis.case
    if part := case.naming.part_of(name):
        return f"no probe reaches it in {part}, and the files alone don't show it to be sound"
    schemes = case.inventory.schemes
    if case.at_load == UNKNOWN or any(schemes.get(it) == UNKNOWN for it in _modules_above(name)):
        return "its format is unknown, so nothing says what error is healthy"
    check = "experts" if expert_part(name) else "probes"
    return "no probe reaches it" if diagnosis.checks.get(check) == RAN else f"`{check}` did not run"


def _modules_above(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name
