"""A dequantized matrix against the reference's own weights, in units of the quantization step.

Rounding to nearest leaves every weight within half a step. A sample of rows shows whether that was
the recipe, and gives the figures of the whole matrix and of each column. Every row is then read.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.grids import Grid
from quantcheck._checks.weights.chunks import (
    TINY,
    cells,
    finite,
    quantile,
    row_chunks,
    sample_rows,
    share,
)
from quantcheck._checks.weights.frames import Frame
from quantcheck._checks.weights.outliers import Outliers
from quantcheck._checks.weights.places import (
    crossing,
    has_same_sizes,
    is_sparse,
    lost_matrix,
    place_of,
    zero_columns,
)
from quantcheck._checks.weights.records import Errors, Place, Side
from quantcheck._checks.weights.smoothing import Gains, unclipped_gains
from quantcheck._checks.weights.steps import NEAREST_RMS, Rounded, Rows

_ROWS_FOR_A_FRAME, _ROWS_FOR_GAINS = 32, 192
_COLUMNS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class ExactPair:
    """QUANT's matrix [outputs, inputs] and the reference's. It is a `Compared`."""

    actual: Tensor
    grid: Grid
    reference: Tensor
    reference_grid: Grid

    def samples(self, frame: Frame) -> tuple[Tensor, Tensor]:
        rows = sample_rows(len(self.actual), _ROWS_FOR_A_FRAME)
        return self.actual[rows].float(), frame(self.reference, rows)

    def along_stream(self, *, writes: bool) -> tuple[Tensor, Tensor]:
        actual, expected = self.actual, self.reference
        actual, expected = (actual.T, expected.T) if writes else (actual, expected)
        rows = sample_rows(len(actual))
        return actual[rows].float(), expected[rows].float()

    def whole(self, frame: Frame) -> Tensor | None:
        return frame(self.reference)

    def row_sizes(self) -> Tensor:
        return self.reference.float().norm(dim=1)

    def row_gains(self, frame: Frame) -> Gains:
        # Columns that GPTQ has zeroed would lower every gain.
        is_live = self.actual[sample_rows(len(self.actual))].abs().amax(0) > 0
        frame = frame if is_live.all() else replace(frame, columns=frame.columns.then(is_live))

        def fitted(rows: slice) -> Gains:
            return Gains.fitted(self.actual[rows].float(), frame(self.reference, rows))

        def unclipped(rows: slice) -> Gains:
            actual, expected = self.actual[rows].float(), frame(self.reference, rows)
            return unclipped_gains(actual, expected, self.grid)

        sample = sample_rows(len(self.actual), _ROWS_FOR_A_FRAME)
        bias = (unclipped(sample).logs - fitted(sample).logs).mean()
        fit = unclipped if bias > thresholds.ARITHMETIC_SLACK else fitted
        return Gains.joined(list(map(fit, row_chunks(*self.actual.shape))))

    def column_gains(self, frame: Frame) -> Gains:
        rows = sample_rows(len(self.actual), _ROWS_FOR_GAINS)
        actual, expected = finite(self.actual[rows]), frame(self.reference, rows)
        # Each row counts by its own step, which goes with its size.
        weights = actual.norm(dim=1, keepdim=True).clamp(min=TINY).reciprocal()
        return Gains.fitted((actual * weights).T, (expected * weights).T)

    def errors(self, frame: Frame) -> Errors:
        actual, reference, theirs = self.actual, self.reference, self.reference_grid
        if frame.is_identity and actual.dtype == reference.dtype and actual.equal(reference):
            return Errors()
        if frame.is_silent is not None:
            actual = actual.masked_fill(frame.is_silent, 0)
        if frame.rotates:
            reference, frame = frame(reference), Frame(slack=frame.slack)
        if (order := self.grid.order) is not None:
            # The columns of each group are put side by side.
            slack = frame.slack.expand(len(order))[order]
            actual, reference = actual[:, order], frame(reference)[:, order]
            frame = Frame(slack=slack)
        return _errors(Rounded(actual, self.grid, reference, theirs, frame))


class _Sample:
    """The errors of a sample of rows, without the weights that were clipped or zeroed as dead."""

    def __init__(self, matrix: Rounded) -> None:
        self.rows = rows = Rows(matrix, sample_rows(len(matrix.actual)))
        self.is_dead = zero_columns(matrix.actual, rows.actual)
        # Each is 1 for the weights that it holds for, and 0 for the rest.
        excess = finite(rows.excess())
        self._is_off = _above(excess, thresholds.HALF_STEP * rows.spread(rows.step))
        counted = (~self.is_dead).float().expand_as(excess)
        self.clipped = 0.0
        self._is_stray = self._is_off
        if self._is_off.sum():
            self._is_stray = _above(excess, rows.spread(rows.unit))
            self.clipped = float((rows.clipped * self._is_stray).mean())
            counted = counted - counted * rows.clipped
            self._is_off, self._is_stray = self._is_off * counted, self._is_stray * counted
        self.error, self.expected = rows.in_steps(counted)
        self._off_by_column = self._is_off.sum(0)[~self.is_dead]

    @property
    def gain(self) -> float:
        """The typical row's multiple of the reference's."""
        shifts = torch.linalg.vecdot(self.error, self.expected) / self.expected.norm(dim=1).square()
        return 1 + float(shifts.nanmedian().nan_to_num(0, 0, 0))

    @property
    def relative_error(self) -> float:
        sizes = self.rows.expected.norm(dim=1)
        errors = finite(self.rows.error).norm(dim=1) / sizes
        return float(errors[sizes > 0].median().nan_to_num(0))

    @property
    def is_nearest(self) -> bool:
        clean = (self._is_off.sum(1) == 0, self._off_by_column == 0)
        return max(map(share, clean)) >= thresholds.NEAREST_SHARE

    @cached_property
    def coarseness(self) -> Tensor:
        """Each live column's error, as a multiple of what rounding to nearest gives."""
        return (self.error.square().mean(0).sqrt() / NEAREST_RMS)[~self.is_dead]

    def excludes_calibration(self, matrix: Rounded) -> bool:
        """Whether some weights are over a step off, and no column is rounded to nearest."""
        if self._is_stray.mean() < thresholds.STRAY_SHARE:
            return False
        live = (~self.is_dead).nonzero()[:, 0]
        spared = live[self._off_by_column <= thresholds.SPARED_SHARE * len(self.error)]
        if len(spared) > thresholds.MOST_SPARED * len(live):
            return False
        # In a GPTQ matrix, the first few that are tried settle it.
        spared = spared[self.error[:, spared].square().sum(0).argsort()]
        shares = (_overshoots(matrix, columns) for columns in spared.split(_COLUMNS_AT_ONCE))
        return all((found > thresholds.OVERSHOOT_SHARE).all() for found in shares)

    def is_offset(self, width: int) -> bool:
        errors = cells(self.error, width)
        explained = errors.mean(2).square() / errors.square().mean(2).clamp(min=TINY)
        return bool(explained.median() > thresholds.OFFSET_SHARE)


def _overshoots(matrix: Rounded, columns: Tensor) -> Tensor:
    """The share of each of these columns that is over half a step off, away from zero.

    Clipping moves a weight only toward zero.
    """
    frame, grid, (outputs, inputs) = matrix.frame, matrix.grid, matrix.actual.shape
    expected = matrix.reference[:, columns] * frame.columns.factors(inputs)[columns]
    expected *= frame.rows.factors(outputs)[:, None]
    most = expected.abs() * (1 + matrix.tolerance.expand(inputs)[columns])
    if grid.steps is not None:
        most += thresholds.HALF_STEP * grid.steps[:, columns // grid.width]
    return (matrix.actual[:, columns].abs() > most).float().mean(0)


def _above(values: Tensor, limits: Tensor) -> Tensor:
    # Flags as floats are several times faster to count and to multiply by than booleans.
    return torch.gt(values, limits, out=torch.empty_like(values))


def _errors(matrix: Rounded) -> Errors:
    sample = _Sample(matrix)
    if sample.is_dead.all():
        zeroed = Errors(lost="zeroed", gain=0.0, error=1.0, is_nearest=False)
        return zeroed if matrix.reference.any() else Errors()
    gain, error, is_nearest = sample.gain, sample.relative_error, sample.is_nearest
    if not is_nearest:
        is_far = error > thresholds.ALIGNED_COSINE
        if is_far and (lost := lost_matrix(sample.rows.actual, sample.rows.expected)):
            return lost.model_copy(update={"kept_sizes": _kept_sizes(matrix)})
        if abs(gain - 1) > _least_gain_shift(error):
            # The first estimate was in steps that a wrong scale had bent.
            columns = matrix.frame.columns.then(torch.tensor(gain))
            matrix = replace(matrix, frame=replace(matrix.frame, columns=columns))
            sample = _Sample(matrix)
            gain, is_nearest = gain * sample.gain, sample.is_nearest
    found = Errors(
        error=error,
        gain=gain,
        residual=sample.relative_error,
        coarseness=float(sample.coarseness.median()),
        finest=quantile(sample.coarseness, thresholds.FINEST_SHARE),
        is_nearest=is_nearest,
        clipped=sample.clipped,
        strays=_strays(matrix, sample.is_dead) if is_nearest else None,
    )
    if found.strays or not is_nearest:
        outliers = Outliers(matrix, sample.is_dead, sample.error, sample.expected)
        found.outliers = (flags := outliers.flags()) and _described(matrix, *flags)
        found.rescaled, found.is_sparse = outliers.rescaled, is_sparse(sample.rows.actual)
    if not is_nearest and sample.excludes_calibration(matrix):
        found.excludes_calibration, found.is_offset = True, sample.is_offset(matrix.cell)
    if sample.is_dead.any():
        steps = sample.rows.expected / sample.rows.spread(sample.rows.unit)
        sizes = steps.square().mean(0).sqrt() * sample.is_dead
        found.has_zeroed_much = bool(sizes.amax() > thresholds.WELL_ABOVE_STEP)
        if (is_zeroed := sizes > thresholds.HALF_STEP).any():
            found.zeroed = _described(matrix, None, is_zeroed)
    return found


def _least_gain_shift(error: float) -> float:
    """The shift in gain from which it would change how a matrix with this error looks."""
    return max(thresholds.NEAREST_GAIN_SHIFT[0], min(error / 4, thresholds.MOST_NEAREST_GAIN_SHIFT))


def _strays(matrix: Rounded, is_dead: Tensor) -> Place | None:
    """Find the weights that are over a whole step off, and neither clipped nor in a dead column."""
    outputs, inputs = matrix.actual.shape
    in_rows, in_columns = torch.zeros(outputs), torch.zeros(inputs)
    for chunk in row_chunks(outputs, inputs):
        if (rows := Rows(matrix, chunk)).has_strays():
            is_stray = _above(finite(rows.excess()), rows.spread(rows.unit))
            is_stray *= (1 - rows.clipped) * ~is_dead
            in_rows[chunk] = is_stray.sum(1)
            in_columns += is_stray.sum(0)
    if not in_rows.any():
        return None
    return _described(matrix, *crossing(in_rows > 0, in_columns > 0, matrix.cell))


def _described(matrix: Rounded, rows: Tensor | None, columns: Tensor | None) -> Place:
    chosen = torch.arange(len(matrix.actual)) if rows is None else rows.nonzero()[:, 0]
    chosen = chosen[sample_rows(len(chosen))]
    actual, expected = matrix.actual[chosen].float(), matrix.frame(matrix.reference, chosen)
    if columns is not None:
        actual, expected = actual[:, columns], expected[:, columns]
        if matrix.grid.order is not None:
            columns = columns[matrix.grid.order.argsort()]
    return place_of(actual, expected, rows, columns)


def _kept_sizes(matrix: Rounded) -> tuple[Side, ...]:
    actual, expected = matrix.actual.float(), matrix.frame(matrix.reference)
    sides: dict[Side, int] = {"rows": 1, "columns": 0}
    return tuple(
        side
        for side, dim in sides.items()
        if has_same_sizes(actual.norm(dim=dim), expected.norm(dim=dim))
    )
