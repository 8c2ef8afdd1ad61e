"""The findings of the `weights` check: one for each cause, with its place and its kind."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.fusion import SHARD_ORDER, fused_name
from quantcheck._checks.weights.descriptions import description, tied_to
from quantcheck._checks.weights.faults import Verdicts
from quantcheck._checks.weights.kinds import Fault, kind_of
from quantcheck._checks.weights.records import ChangedTensor
from quantcheck._lint.problems import natural_order
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem
from quantcheck._wording import some

_EXPORT_AGAIN = "Export again, and check that REF is the model it was made from."
_COPY = "Copy it from the reference, or export again."
_FIXES = {
    "not-from-reference": "Quantize from this reference, or compare with the model that QUANT was "
    "made from. After quantization-aware training, pass --allow not-from-reference.",
    "coarse": "Check that REF is the model it was made from, and that it was quantized only once. "
    "After quantization-aware training, pass --allow weights-differ.",
    "offset": "Export again, and check that the zero points' format matches the config.",
    "clipped": "Quantize again, and check how the observer chose its scales.",
    "uncompensated": "Add it to that norm's smoothing mapping, and quantize again.",
    "idle": "If these inputs matter, calibrate on more data, or more varied data.",
}
# These come from the recipe or its source, so all matrices that have one are one finding.
_CODES = {"not-from-reference": "not-from-reference", "idle": "zeroed-weights"}


def weight_problems(verdicts: Verdicts) -> list[Problem]:
    """One problem for each cause, in the order of the forward pass."""
    problems = [_matrix_problem(faults, verdicts.tokens) for faults in _causes(verdicts.faults)]
    changed: dict[str, list[ChangedTensor]] = defaultdict(list)
    for tensor in sorted(verdicts.changed, key=lambda tensor: _order(tensor.site)):
        changed[kind_of(tensor.name)].append(tensor)
    for alike in changed.values():
        is_widespread = len(alike) > thresholds.MOST_SEPARATE_PLACES
        problems += map(_tensor_problem, [alike] if is_widespread else ([one] for one in alike))
    return sorted(problems, key=lambda problem: _order(problem.sites[0]))


def _order(site: str) -> tuple[tuple[float, float], list[str], int]:
    block, _, role = site.rpartition(".")
    depth, place = sites.forward_order(site)
    # One expert's projections stay together.
    place = 2 if sites.expert_of(site) else place
    return (depth, place), natural_order(block), SHARD_ORDER.get(role, 0)


def _causes(faults: list[Fault]) -> Iterator[list[Fault]]:
    """Group the faults. What smoothing ties together is one place, and many alike are one cause."""
    kinds: dict[object, dict[str, list[Fault]]] = defaultdict(lambda: defaultdict(list))
    # Some of the matrices that were made from other weights can fall short of showing that.
    is_from_elsewhere = any(fault.kind == "not-from-reference" for fault in faults)
    for fault in sorted(faults, key=lambda fault: _order(fault.matrix.site)):
        matrix, place = fault.matrix, fault.place
        kind = "not-from-reference" if fault.kind == "coarse" and is_from_elsewhere else fault.kind
        shape = place and (place.change, place.rows is None, place.columns is None)
        key = kind, matrix.lost, matrix.numbers[1] >= 16, shape if kind == "place" else None
        if kind in _CODES:
            unit = ""
        elif (tied := tied_to(fault)) and matrix.partner and matrix.partner.endswith(tied[0]):
            unit = min(matrix.site, matrix.partner)
        elif tied:
            unit = fused_name(matrix.site)
        else:
            # A tied lm_head is the embedding's module.
            unit = matrix.site if sites.expert_of(matrix.site) else matrix.module
        kinds[key][unit].append(fault)
    for places in kinds.values():
        if len(places) > thresholds.MOST_SEPARATE_PLACES:
            yield [fault for faults in places.values() for fault in faults]
        else:
            yield from places.values()


def _matrix_problem(faults: list[Fault], texts: dict[int, str]) -> Problem:
    first = min(faults, key=lambda fault: (fault.kind == "coarse", not fault.is_defect))
    matrix, message = first.matrix, description(first, texts)
    if len(faults) > 1:
        roles = dict.fromkeys(fault.matrix.site.rpartition(".")[2] for fault in faults)
        message += f" It affects {len(faults):,} matrices ({some(roles)})."
    evidence: dict[str, Any] = {"fault": matrix.lost or first.kind}
    evidence |= {"error": matrix.error, "gain": matrix.gain, "coarseness": matrix.coarseness}
    if first.place:
        evidence |= {"fault": first.place.change} | first.place.model_dump(exclude={"change"})
    if tied := tied_to(first):
        evidence["tied_to"] = tied
    if expert := sites.expert_of(matrix.site):
        evidence["expert"] = expert[1]
    is_plain = matrix.numbers[1] >= 16
    usual_fix = _COPY if is_plain else _EXPORT_AGAIN
    return Problem(
        _CODES.get(first.kind, "tensor-drift" if is_plain else "weights-differ"),
        message,
        _COPY if is_plain and first.kind == "coarse" else _FIXES.get(first.kind, usual_fix),
        tuple(dict.fromkeys(fault.matrix.module for fault in faults)),
        "fail" if any(fault.is_defect for fault in faults) else "warn",
        evidence=evidence,
        sites=tuple(fault.matrix.site for fault in faults),
    )


def _tensor_problem(tensors: list[ChangedTensor]) -> Problem:
    first = tensors[0]
    message = (
        f"Its unquantized {first.name.rpartition('.')[2]} differs from the reference's by "
        f"{first.error:,.1%}, most at index {first.worst}, and nothing makes up for it."
    )
    if len(tensors) > 1:
        message += f" It affects {len(tensors):,} tensors."
    return Problem(
        "tensor-drift",
        message,
        _COPY,
        tuple(dict.fromkeys(tensor.name.rpartition(".")[0] or tensor.name for tensor in tensors)),
        evidence={"fault": "changed", "tensor": first.name, "error": first.error},
        sites=tuple(dict.fromkeys(tensor.site for tensor in tensors)),
    )
