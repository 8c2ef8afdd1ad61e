"""The differences that a change of basis could account for, which the files did not show.

A recipe treats like modules alike, so a change to only a few of them is no change of basis.
"""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from quantcheck._checks.weights.kinds import Fault, kind_of
from quantcheck._checks.weights.records import Comparison, Side
from quantcheck._schema import sites

# The vectors that a change of basis reaches: biases, and the norms that projections read.
_CAN_MOVE = re.compile(r"bias$|(?<!\b[qk]_)(norm|\bln)[^.]*\.weight$")


class _End(NamedTuple):
    """A norm, or one side of a matrix, that factors have moved into or out of."""

    name: str
    side: Side
    length: int


def rebased(comparison: Comparison, faults: list[Fault]) -> set[str]:
    """The sites of matrices, and the names of tensors, that an unknown basis may account for."""
    found = _rebased_as_a_rule(comparison, faults)
    # What would undo a factor may be in a module that was not judged.
    unknown = found | {skipped.site for skipped in comparison.skipped}
    blocks, layers = set(map(sites.parent_of, unknown)), set(map(sites.layer_or_end, unknown))
    for fault in faults:
        if fault.kind == "rescaled" and sites.parent_of(fault.matrix.site) in blocks:
            found.add(fault.matrix.site)
    return found | {
        tensor.name
        for tensor in comparison.changed
        if _CAN_MOVE.search(tensor.name) and sites.layer_or_end(tensor.site) in layers
    }


def _rebased_as_a_rule(comparison: Comparison, faults: list[Fault]) -> set[str]:
    """What most like modules share, and a permutation, a rotation or moved factors could make."""
    whole = [fault for fault in faults if _may_be_a_basis(fault)]
    counts = Counter(kind_of(matrix.site) for matrix in comparison.matrices)
    counts.update(map(kind_of, (*comparison.matching, *(one.name for one in comparison.changed))))
    changed = Counter(kind_of(fault.matrix.site) for fault in whole)
    changed.update(kind_of(tensor.name) for tensor in comparison.changed)

    def is_the_rule(name: str) -> bool:
        return 2 * changed[kind_of(name)] > counts[kind_of(name)]

    matrices = [fault.matrix for fault in whole if is_the_rule(fault.matrix.site)]
    tensors = [tensor for tensor in comparison.changed if is_the_rule(tensor.name)]
    lost = [matrix for matrix in matrices if matrix.lost]
    # Then the residual stream itself is in a basis that could not be solved.
    is_unaligned = any(matrix.site == sites.EMBEDDING for matrix in lost) and (
        2 * len(lost) > len(comparison.matrices)
    )
    if comparison.is_rebased or is_unaligned:
        movable = (one for one in tensors if _CAN_MOVE.search(one.name))
        return {matrix.site for matrix in matrices} | {tensor.name for tensor in movable}
    mixed: dict[str, list[_End]] = defaultdict(list)
    scaled: dict[str, list[_End]] = defaultdict(list)
    for matrix in matrices:
        ends = {"rows": matrix.shape[0], "columns": matrix.shape[1]}
        # Mixing a matrix's rows keeps the sizes of its columns.
        for kept in matrix.kept_sizes:
            side: Side = "columns" if kept == "rows" else "rows"
            mixed[sites.parent_of(matrix.site)].append(_End(matrix.site, side, ends[side]))
        if matrix.rescaled:
            end = _End(matrix.site, matrix.rescaled, ends[matrix.rescaled])
            scaled[sites.layer_or_end(matrix.site)].append(end)
    for tensor in tensors:
        scaled[sites.layer_or_end(tensor.site)].append(_End(tensor.name, "rows", tensor.elements))
    return {
        end.name
        for groups, may_cancel in ((mixed, _are_joined), (scaled, _have_unknown_wiring))
        for group in groups.values()
        for end in group
        if any(may_cancel(end, other) for other in group if other.name != end.name)
    }


def _may_be_a_basis(fault: Fault) -> bool:
    if fault.kind == "lost":
        return fault.matrix.lost == "differs"
    return fault.kind in ("rescaled", "coarse")


def _are_joined(one: _End, other: _End) -> bool:
    """Whether one end's channels could be the other's: outputs and inputs, or queries and keys."""
    roles = {end.name.removesuffix(".weight").rpartition(".")[2][:2] for end in (one, other)}
    return one.side != other.side or (one.side == "rows" and roles == {"q_", "k_"})


def _have_unknown_wiring(one: _End, other: _End) -> bool:
    """Whether factors could pass between two ends by a wiring that was not tried."""
    return _are_joined(one, other) and (one.side == other.side or one.length != other.length)
