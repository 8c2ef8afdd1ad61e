"""A dequantized matrix against a recording's sketch of the reference's.

QUANT's matrix is summed as the reference's was. Its steps say how far rounding should move each
sum, so a row or a column is again measured in steps, though from a few sums and its norm alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.grids import Grid
from quantcheck._checks.weights.chunks import finite, row_chunks, sample_rows, share
from quantcheck._checks.weights.frames import Frame
from quantcheck._checks.weights.lines import Lines
from quantcheck._checks.weights.places import change_of, is_sparse, zero_columns
from quantcheck._checks.weights.records import Errors, Place, Side
from quantcheck._checks.weights.sketches import signs
from quantcheck._checks.weights.smoothing import Gains
from quantcheck._checks.weights.steps import FP4_STEP, FP8_STEP, NEAREST_RMS

# The relative error of a sum that is stored in bfloat16.
_STORED_ERROR = 2.0**-9


@dataclass(frozen=True)
class SketchedPair:
    """QUANT's matrix [outputs, inputs], and the sketch of the reference's. It is a `Compared`."""

    actual: Tensor
    grid: Grid
    # [outputs, 1 + S] and [inputs, 1 + S]. The second is None if QUANT has only some of the rows.
    rows: Tensor
    columns: Tensor | None
    # The relative error of the reference's own rounding.
    rounding: float
    is_embedding: bool

    def samples(self, frame: Frame) -> tuple[Tensor, Tensor]:
        if self.columns is None:
            lines = self._lines(frame)["rows"]
            return lines.actual.T, lines.expected.T
        down = frame.rows.dual(self._down) if frame.rows.steps else None
        sums = self._column_sums if down is None else self._sums_down(down)
        return sums, frame.along_columns(self.columns[:, 1:].T)

    def along_stream(self, *, writes: bool) -> tuple[Tensor, Tensor]:
        if writes or self.columns is None:
            return self._across @ self.actual.float().T, self.rows[:, 1:].T
        return self._column_sums, self.columns[:, 1:].T

    def whole(self, frame: Frame) -> Tensor | None:
        return None

    def row_sizes(self) -> Tensor:
        return self.rows[:, 0]

    def row_gains(self, frame: Frame) -> Gains:
        return self._lines(frame)["rows"].gains()

    def column_gains(self, frame: Frame) -> Gains:
        return self._lines(frame)["columns"].gains()

    def errors(self, frame: Frame) -> Errors:
        sample = self.actual[sample_rows(len(self.actual))].float()
        is_silent = torch.tensor(False) if frame.is_silent is None else frame.is_silent
        is_dead = zero_columns(self.actual, sample) & ~is_silent
        sides = self._lines(frame)
        zeroed_rows = self._zeroed_rows(sides["rows"], frame)
        # Undoing a norm that was folded into a rotation can bury the rows' sums in noise.
        best = min(sides, key=lambda side: sides[side].relative_noise)
        error, gain = sides[best].relative_error, sides[best].gain
        if error > thresholds.ALIGNED_COSINE and not any(one.is_aligned for one in sides.values()):
            change = change_of(sides[best].actual, sides[best].expected)[0]
            kept = tuple(side for side, lines in sides.items() if lines.may_have_same_sizes)
            return Errors(lost=change, gain=gain, error=error, is_nearest=False, kept_sizes=kept)
        if error <= 2 * _STORED_ERROR and self.grid.bits >= 16:
            # That is all the sketch's own rounding.
            error = 0.0
        sides = {
            side: lines.times(gain)
            for side, lines in sides.items()
            if side == best or lines.relative_noise < thresholds.LOST_SHIFT
        }
        if "columns" in sides:
            sides["columns"] = replace(sides["columns"], is_ignored=is_dead | is_silent)
        found = Errors(
            error=error,
            gain=gain,
            residual=sides[best].relative_error,
            coarseness=min(lines.coarseness for lines in sides.values()),
            finest=sides.get("columns", sides[best]).coarseness_at(thresholds.FINEST_SHARE),
            is_nearest=any(lines.is_nearest for lines in sides.values()),
            is_sparse=is_sparse(sample),
        )
        outliers = {
            side: lines.bad_rows() if side == "rows" else lines.bad_bands()
            for side, lines in sides.items()
        }
        found.outliers = zeroed_rows or _narrowest(sides, outliers)
        if found.is_nearest:
            strays = {side: lines.strays() | outliers[side] for side, lines in sides.items()}
            found.strays = zeroed_rows or _narrowest(sides, strays)
        shares = {side: share(lines.rescaled()) for side, lines in sides.items()}
        most = max(shares, key=shares.__getitem__)
        found.rescaled = most if shares[most] > thresholds.SKETCHED_RESCALED_SHARE else None
        if is_dead.any() and "columns" in sides:
            is_zeroed = is_dead & sides["columns"].is_well_above_step
            if is_zeroed.any():
                found.zeroed = sides["columns"].place(is_zeroed, "columns")
                found.has_zeroed_much = True
        return found

    def _zeroed_rows(self, rows: Lines, frame: Frame) -> Place | None:
        """The rows of zeros, where the reference's are not faint. A rotation leaves none faint."""
        flags = rows.actual.abs().amax(1) == 0
        if not frame.rows.rotates:
            flags &= self.rows[:, 0] > thresholds.SKETCHED_SHRUNK * self.rows[:, 0].median()
        if flags.any():
            flags[flags.clone()] = self.actual[flags].abs().amax(1) == 0
        return rows.place(flags, "rows") if flags.any() else None

    @property
    def _across(self) -> Tensor:
        return signs(self.actual.shape[1], self.rows.shape[1] - 1, is_centred=self.is_embedding)

    @property
    def _down(self) -> Tensor:
        return signs(len(self.actual), self.rows.shape[1] - 1)

    @cached_property
    def _column_sums(self) -> Tensor:
        return self._sums_down(self._down)

    def _sums_down(self, down: Tensor) -> Tensor:
        chunks = row_chunks(*self.actual.shape)
        return torch.stack([down[:, rows] @ self.actual[rows].float() for rows in chunks]).sum(0)

    def _lines(self, frame: Frame) -> dict[Side, Lines]:
        """Sum QUANT's rows and columns, in one pass."""
        outputs, inputs = self.actual.shape
        across, down = frame.columns.dual(self._across), frame.rows.dual(self._down)
        # The square of what each weight counts for in a row's sums, and in a column's.
        in_row, in_column = across.square().mean(0), down.square().mean(0)
        slack = frame.slack.clamp(max=1).square().expand(inputs) * thresholds.SLACK_VARIANCE
        row_sums, row_squares = torch.zeros(outputs, len(across)), torch.zeros(outputs, 2)
        column_sums, column_squares = torch.zeros(len(down), inputs), torch.zeros(inputs)
        in_row_and_slack = torch.stack([in_row, in_row * slack], 1)
        for rows in row_chunks(outputs, inputs):
            values = self.actual[rows].float()
            squares = values.square()
            row_sums[rows], row_squares[rows] = values @ across.T, squares @ in_row_and_slack
            column_sums += down[:, rows] @ values
            column_squares += in_column[rows] @ squares
        row_steps, column_steps = self._step_variances(in_row, in_column)
        relative = self._relative_variance
        squares = finite(row_squares[:, 0].sqrt()).square()
        # The reference's sums hold its silent columns, and any one row may have large ones there.
        missing = 0.0
        if frame.is_silent is not None and self.columns is not None:
            energies = self.columns[:, 0].square()
            missing = thresholds.WILD * float(energies[frame.is_silent].sum() / energies.sum())
        norms = squares.sqrt(), self.rows[:, 0] * frame.rows.factors(outputs).abs()
        found: dict[Side, Lines] = {
            "rows": Lines(
                finite(row_sums),
                frame.rows(self.rows[:, 1:].T).T,
                finite(row_steps + (relative + missing) * squares + row_squares[:, 1]),
                None if frame.rotates or missing else norms,
                inputs,
                self._most_growth,
            )
        }
        if self.columns is not None:
            squares = finite(column_squares.sqrt()).square()
            norms = squares.sqrt(), self.columns[:, 0] * frame.columns.factors(inputs).abs()
            found["columns"] = Lines(
                finite(column_sums.T),
                frame.along_columns(self.columns[:, 1:].T).T,
                finite(column_steps + (relative + slack) * squares),
                None if frame.columns.rotates else norms,
                outputs,
                self._most_growth,
            )
        return found

    @property
    def _most_growth(self) -> float:
        """The factor on a group's largest weight that rounds up by half a step, with a margin."""
        grid = self.grid
        gap = 1 / grid.steps_to_peak if grid.kind == "int" else grid.relative_step
        return thresholds.SKETCHED_REPLACED + gap / 2

    @property
    def _relative_variance(self) -> float:
        """The variance of a weight's error that goes with its size, over that size squared."""
        grid = self.grid
        step = FP8_STEP * grid.relative_step if grid.kind == "float" and grid.bits >= 8 else 0
        step = thresholds.PLAIN_STEP if grid.bits >= 16 else step
        return (step * NEAREST_RMS) ** 2 + self.rounding**2 + _STORED_ERROR**2

    def _step_variances(self, in_row: Tensor, in_column: Tensor) -> tuple[Tensor, Tensor]:
        """The variance that the scales' steps give each row's sums, and each column's."""
        grid = self.grid
        if grid.steps is None:
            return torch.zeros(len(in_column)), torch.zeros(len(in_row))
        factor = FP4_STEP if grid.kind == "float" and grid.bits < 8 else 1
        variances = finite(grid.steps * (factor * NEAREST_RMS)).square()
        groups = torch.arange(len(in_row)) // grid.width
        groups = groups if grid.order is None else groups[grid.order.argsort()]
        by_group = torch.zeros(variances.shape[1]).index_add_(0, groups, in_row)
        return variances @ by_group, (in_column @ variances)[groups]


def _narrowest(sides: dict[Side, Lines], flags: dict[Side, Tensor]) -> Place | None:
    """The place of the flagged lines. Bad rows disturb every column, so the fewer are the place."""
    flagged = [side for side in flags if flags[side].any()]
    if not flagged:
        return None
    side = min(flagged, key=lambda side: share(flags[side]))
    return sides[side].place(flags[side], side)
