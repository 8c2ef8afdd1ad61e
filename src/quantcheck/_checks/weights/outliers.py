"""The rows, groups and columns of a matrix that are further off than calibration puts them.

GPTQ passes each column's error on to later columns. That can bury a few columns in error, and a
row that writes massive activations, but it leaves their gain at 1. So size alone is no fault: the
reference's weights must be gone from a part, or be there as a clean multiple. All figures are in
steps, and each part is measured against the others in its own columns.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks.weights.chunks import TINY, cells, row_chunks, sample_rows, share
from quantcheck._checks.weights.places import crossing
from quantcheck._checks.weights.records import Side
from quantcheck._checks.weights.steps import NEAREST_RMS, Rounded, Rows

# So many of a cell's largest errors are left out, so that they don't speak for the rest.
_TRIMMED = 2


@dataclass(frozen=True)
class Moments:
    """Means of the error squared, the error times the reference's weight, and that squared."""

    errors: Tensor
    products: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, error: Tensor, expected: Tensor, dim: int) -> "Moments":
        pairs = ((error, error), (error, expected), (expected, expected))
        return cls(*((one * other).mean(dim) for one, other in pairs))

    @cached_property
    def shift(self) -> Tensor:
        """The gain, less 1."""
        return self.products / self.sizes.clamp(min=TINY)

    def left_by(self, shift: Tensor) -> Tensor:
        """The squared error that a gain of 1 + `shift` leaves, before that gain magnified it."""
        left = self.errors - 2 * shift * self.products + shift.square() * self.sizes
        return left.clamp(min=0) / (1 + shift).square().clamp(min=1)

    @property
    def is_lost(self) -> Tensor:
        is_wild = self.errors > thresholds.WILD**2 * self.sizes
        return (self.shift.abs() > thresholds.LOST_SHIFT) | is_wild


class Outliers:
    """One pass over a matrix. `error` and `expected` are a sample of its rows, in steps."""

    def __init__(self, matrix: Rounded, is_dead: Tensor, error: Tensor, expected: Tensor) -> None:
        self._matrix, self._live = matrix, (~is_dead).float()
        outputs, inputs = matrix.actual.shape
        self._columns = Moments.of(error, expected, 0)
        # The typical squared error of each cell, or what rounding to nearest gives if that is more.
        squares = cells(error, matrix.cell).norm(dim=2).square() / matrix.cell
        self._levels = squares.median(0).values.clamp(min=NEAREST_RMS**2)
        self._rescaled_rows, self._bad_rows, self._rows_with_bad_cells = torch.zeros(
            3, outputs, dtype=torch.bool
        )
        self._bad_cells = torch.zeros(len(self._levels), dtype=torch.bool)
        chunks = row_chunks(outputs, inputs)
        suspects = torch.cat([self._suspects(Rows(matrix, rows)) for rows in chunks]).nonzero()[
            :, 0
        ]
        for rows in row_chunks(len(suspects), inputs):
            self._examine(suspects[rows])

    @property
    def rescaled(self) -> Side | None:
        """The side along which many parts are each a multiple of the reference's."""
        rows, columns = share(self._rescaled_rows), share(self._rescaled_columns)
        if max(rows, columns) <= thresholds.RESCALED_SHARE:
            return None
        return "rows" if rows > columns else "columns"

    def flags(self) -> tuple[Tensor | None, Tensor | None] | None:
        """The rows and the columns that are off, with None for all of them. None if none is."""
        rows, columns = self._bad_rows, self._rescaled_columns | self._lost_columns()
        width = self._matrix.cell
        in_cells = self._bad_cells.repeat_interleave(width)[: len(columns)]
        if columns.any() and not 0 < share(rows) < share(columns):
            most = cells(columns[None].float(), width).mean(2)[0] > 0.5
            return None, columns | most.repeat_interleave(width)[: len(columns)]
        if rows.any():
            return rows, None
        return crossing(self._rows_with_bad_cells, in_cells, width) if in_cells.any() else None

    def _suspects(self, rows: Rows) -> Tensor:
        """Flag the rows that are loud, or have a cell that is. This is all that most rows cost."""
        width = self._matrix.cell
        errors = cells(rows.error, width).norm(dim=2)
        loudness = (errors / rows.spread(rows.unit, width)).square_() / (width * self._levels)
        is_suspect = ~(loudness.amax(1) < thresholds.SUSPECT_CELL**2)
        if is_suspect.any():
            sizes = cells(rows.size[is_suspect], width).norm(dim=2)
            is_small = errors[is_suspect] < thresholds.RESCALED_SHIFT * sizes
            is_quiet = loudness[is_suspect] < thresholds.SUSPECT_CELL**2
            is_suspect[is_suspect.clone()] = ~(is_quiet | is_small).all(1)
        # The cap keeps one loud cell from speaking for its row.
        capped = loudness.clamp_(max=thresholds.LOUD_ROW**2)
        return is_suspect | (capped.mean(1) > thresholds.SUSPECT_ROW**2)

    def _examine(self, chosen: Tensor) -> None:
        rows, width = Rows(self._matrix, chosen), self._matrix.cell
        in_steps = rows.in_steps((1 - rows.clipped) * self._live)
        error, expected = (cells(values, width) for values in in_steps)
        largest = error.abs().topk(min(_TRIMMED, width // 8), dim=2).indices
        parts = Moments.of(error.scatter(2, largest, 0), expected.scatter(2, largest, 0), 2)
        is_zero = cells(rows.actual, width).abs().amax(2) == 0
        is_large = (expected.square().mean(2)) > thresholds.WELL_ABOVE_STEP**2

        def typical(values: Tensor) -> Tensor:
            return values.median(1, keepdim=True).values

        loudness, shift = typical(parts.errors / self._levels), typical(parts.shift)
        left = typical(parts.left_by(shift) / self._levels)
        is_rescaled = (shift.abs() > thresholds.RESCALED_SHIFT) & (
            left < thresholds.ROW_MULTIPLE_LEAVES * loudness
        )
        is_rescaled &= typical(parts.sizes) > thresholds.WELL_ABOVE_STEP**2
        count = rows.error.shape[1]
        is_lost = _is_gone(shift, typical(parts.sizes), typical(parts.left_by(shift)), count)
        is_lost |= typical(parts.errors / parts.sizes.clamp(min=TINY)) > thresholds.WILD**2
        if self._matrix.grid.bits >= 16:
            # Nothing calibrates a matrix that stays in 16 bits.
            is_lost = typical(parts.errors / parts.sizes.clamp(min=TINY)) > thresholds.PLAIN_ROW**2
        is_lost &= loudness > thresholds.LOUD_ROW**2
        is_zeroed = is_zero.all(1) & is_large.any(1)
        self._rescaled_rows[chosen] = is_rescaled[:, 0]
        self._bad_rows[chosen] = (is_rescaled | is_lost)[:, 0] | is_zeroed

        # Error that comes from the row's other groups is in their steps, and not in this one's.
        unit = rows.spread(rows.unit, width)
        own_share = (unit / unit.amax(1, keepdim=True)).square()
        beside_row = parts.errors / self._levels / loudness.clamp(min=1)
        is_multiple = parts.left_by(parts.shift) < thresholds.CELL_MULTIPLE_LEAVES * parts.errors
        is_bad = is_multiple & (parts.shift.abs() > thresholds.LOST_SHIFT)
        is_bad &= beside_row > thresholds.LOUD_MULTIPLE**2
        is_bad |= parts.is_lost & (beside_row * own_share > thresholds.LOUD_CELL**2)
        is_bad |= (is_zero & is_large) | ~cells(rows.actual, width).sum(2).isfinite()
        self._rows_with_bad_cells[chosen] = is_bad.any(1)
        self._bad_cells |= is_bad.any(0)

    @cached_property
    def _rescaled_columns(self) -> Tensor:
        columns = self._columns
        is_multiple = (
            columns.left_by(columns.shift) < thresholds.ROW_MULTIPLE_LEAVES * columns.errors
        )
        is_large = columns.sizes > thresholds.WELL_ABOVE_STEP**2
        return is_multiple & is_large & (columns.shift.abs() > thresholds.RESCALED_COLUMN_SHIFT)

    def _lost_columns(self) -> Tensor:
        columns, count = self._columns, len(self._bad_rows[sample_rows(len(self._bad_rows))])
        is_gone = _is_gone(columns.shift, columns.sizes, columns.left_by(columns.shift), count)
        return is_gone & (columns.sizes > thresholds.WELL_ABOVE_STEP**2)


def _is_gone(shift: Tensor, sizes: Tensor, left: Tensor, count: int) -> Tensor:
    """Flag the parts of `count` weights that have lost the reference's, by far more than chance."""
    is_sure = shift.square() * sizes * count > thresholds.STANDARD_ERRORS**2 * left
    return is_sure & (shift < -thresholds.LOST_SHIFT)
