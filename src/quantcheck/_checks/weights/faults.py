"""Which of a comparison's errors no recipe explains, and what kind of fault each is."""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from quantcheck import _thresholds as thresholds
from quantcheck._checks.weights.kinds import Fault, kind_of
from quantcheck._checks.weights.records import ChangedTensor, Comparison, Matrix
from quantcheck._checks.weights.unknown_basis import rebased
from quantcheck._schema import sites

UNKNOWN_BASIS = "they differ from the reference's as an unknown change of basis would make them"
PRUNED = "they differ from the reference's as pruning would make them"
_MISREAD = "the engine reads them in a way that quantcheck does not know"


@dataclass(slots=True)
class Verdicts:
    faults: list[Fault] = field(default_factory=list)
    changed: list[ChangedTensor] = field(default_factory=list)
    # The modules and tensors that were not judged, by reason.
    not_judged: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The matrices that were judged, healthy or not.
    judged: list[Matrix] = field(default_factory=list)
    tokens: dict[int, str] = field(default_factory=dict)


def judge_weights(comparison: Comparison, working: Container[str] = ()) -> Verdicts:
    """Sort the errors into faults, and what can't be judged.

    `working` has the sites of the matrices whose outputs a probe has shown to be right.
    """
    verdicts, peers = Verdicts(tokens=comparison.tokens), _Peers(comparison.matrices)
    for skipped in comparison.skipped:
        verdicts.not_judged[skipped.reason].append(skipped.name)
    found = (_fault(matrix, peers, comparison) for matrix in comparison.matrices)
    faults = [fault for fault in found if fault]
    sparse = Counter(kind_of(fault.matrix.site) for fault in faults if fault.matrix.is_sparse)
    unknown = rebased(comparison, faults)
    for fault in faults:
        matrix = fault.matrix
        if matrix.site in unknown:
            verdicts.not_judged[UNKNOWN_BASIS].append(matrix.module)
        elif matrix.is_sparse and 2 * sparse[kind_of(matrix.site)] > max(2, peers.count(matrix)):
            verdicts.not_judged[PRUNED].append(matrix.module)
        elif matrix.lost and matrix.site in working:
            verdicts.not_judged[_MISREAD].append(matrix.module)
        else:
            verdicts.faults.append(fault)
    for tensor in comparison.changed:
        if tensor.name in unknown:
            verdicts.not_judged[UNKNOWN_BASIS].append(tensor.name)
        else:
            verdicts.changed.append(tensor)
    left_out = {name for names in verdicts.not_judged.values() for name in names}
    verdicts.judged = [matrix for matrix in comparison.matrices if matrix.module not in left_out]
    return verdicts


class _Peers:
    """What the matrices in one number format, and those of one kind among them, have in common."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self._all, self._clean, self._calibrated = (Counter[object]() for _ in range(3))
        for matrix in matrices:
            for key in (matrix.numbers, self._kind(matrix)):
                self._all[key] += 1
                self._clean[key] += _is_clean(matrix)
                self._calibrated[key] += _looks_calibrated(matrix)

    def count(self, matrix: Matrix) -> int:
        return self._all[self._kind(matrix)]

    def round_to_nearest(self, matrix: Matrix) -> bool:
        """Whether the recipe rounded this matrix to nearest, going by the others.

        An expert that few calibration tokens reached can look so but for a few columns.
        """
        if matrix.numbers[1] >= 16 and sites.layer_of(matrix.site) is None:
            return True
        kind, others = self._kind(matrix), self._all[matrix.numbers] - 1
        calibrated = self._calibrated[kind] - _looks_calibrated(matrix)
        clean = self._clean[matrix.numbers] - _is_clean(matrix)
        return (
            calibrated <= thresholds.CALIBRATED_PEERS * self._all[kind]
            and clean >= thresholds.CLEAN_PEERS * others
        )

    @staticmethod
    def _kind(matrix: Matrix) -> object:
        return matrix.numbers, kind_of(matrix.site)


def _is_clean(matrix: Matrix) -> bool:
    return matrix.is_nearest and not matrix.strays


def _looks_calibrated(matrix: Matrix) -> bool:
    is_broken = matrix.lost or matrix.excludes_calibration or matrix.outliers
    return not (matrix.is_nearest or is_broken)


def _fault(matrix: Matrix, peers: _Peers, comparison: Comparison) -> Fault | None:
    if matrix.is_uncompensated:
        return Fault(matrix, "uncompensated")
    if matrix.lost:
        return Fault(matrix, "lost")
    # A rotation is solved from rounded weights, and so is not exact enough for half a step.
    among_nearest = peers.round_to_nearest(matrix) and not matrix.is_rotated
    is_nearest = among_nearest and matrix.is_nearest
    if matrix.rescaled and not matrix.is_nearest and not _is_in_groups(matrix):
        return Fault(matrix, "rescaled", matrix.outliers)
    if abs(matrix.gain - 1) > _gain_limit(matrix, comparison, is_nearest=is_nearest):
        return Fault(matrix, "gain")
    if matrix.clipped > thresholds.CLIPPED_SHARE:
        return Fault(matrix, "clipped")
    if matrix.zeroed and matrix.has_zeroed_much and matrix.has_live_inputs:
        return Fault(matrix, "place", matrix.zeroed)
    if matrix.is_offset:
        return Fault(matrix, "offset")
    is_from_elsewhere = _is_from_elsewhere(matrix)
    if is_from_elsewhere and (among_nearest or _is_coarse(matrix, comparison)):
        return Fault(matrix, "not-from-reference")
    if place := (is_nearest and matrix.strays) or matrix.outliers:
        return Fault(matrix, "place", place)
    if _is_coarse(matrix, comparison):
        return Fault(matrix, "coarse")
    if is_from_elsewhere:
        # A recipe that quantcheck does not know might cost this much.
        return Fault(matrix, "not-from-reference", is_defect=False)
    return Fault(matrix, "idle", matrix.zeroed, is_defect=False) if matrix.zeroed else None


def _is_in_groups(matrix: Matrix) -> bool:
    """Whether a matrix's outliers are whole groups, whose own scales are then at fault."""
    columns, width = matrix.outliers and matrix.outliers.columns, matrix.group
    return bool(columns and width and columns.is_in_groups_of(width))


def _gain_limit(matrix: Matrix, comparison: Comparison, *, is_nearest: bool) -> float:
    # A sketch can't leave out the clipped weights, which lower the gain: twice, in a pair.
    is_exact = matrix.numbers[1] >= 16 or (is_nearest and not comparison.is_sketched)
    least, linear, square = (
        thresholds.NEAREST_GAIN_SHIFT if is_exact else thresholds.CALIBRATED_GAIN_SHIFT
    )
    error = min(matrix.residual, thresholds.MULTIPLE_WITHIN)
    limit = max(least, linear * error, square * error**2)
    if is_exact:
        limit = min(limit, max(thresholds.MOST_NEAREST_GAIN_SHIFT, error**2))
    return 2 * limit if matrix.partner and comparison.is_sketched else limit


def _is_from_elsewhere(matrix: Matrix) -> bool:
    """Whether a quantized matrix has more error than rounding, as no calibration leaves it."""
    is_judged = matrix.numbers[1] < 16 and not matrix.is_rotated
    return is_judged and matrix.excludes_calibration and matrix.coarseness > thresholds.COARSE


def _is_coarse(matrix: Matrix, comparison: Comparison) -> bool:
    if matrix.numbers[1] < 16:
        if not comparison.is_sketched:
            return matrix.finest > thresholds.COARSE_THROUGHOUT
        return matrix.finest > thresholds.SKETCHED_COARSE[".experts." in matrix.site]
    # A projection may have been saved dequantized from 8 bits.
    may_be_rounded = sites.layer_of(matrix.site) is not None or matrix.is_rotated
    limit = thresholds.UNQUANTIZED_PROBE_LIMIT if may_be_rounded else thresholds.TENSOR_DRIFT
    # A quantized reference's own rounding may be all of the error.
    return matrix.error > limit and not matrix.is_nearest
