"""A dequantized matrix beside the reference's, with the quantization step of each weight."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.grids import Grid
from quantcheck._checks.weights.chunks import HUGE, TINY, cells, finite, sample_rows
from quantcheck._checks.weights.frames import Frame

# The RMS of an error that is uniform within half a step.
NEAREST_RMS = 12**-0.5
# The columns of a row that are judged together, where a scale serves more than `_WIDEST_CELL`.
_CELL, _WIDEST_CELL = 32, 128
# The steps from zero to the peak in 4 bits. No floor on a step is finer than theirs.
_FOUR_BITS = 8
# The uniform step that costs what a float format does: FP8's, as a share of the widest gap at a
# row's RMS, and FP4's, as a multiple of its narrowest gap.
FP8_STEP, FP4_STEP = 0.73, 1.85


@dataclass(frozen=True)
class Rounded:
    """QUANT's matrix [outputs, inputs], and the reference's that it should be a rounding of."""

    actual: Tensor
    grid: Grid
    reference: Tensor
    # The reference's own grid. QUANT may have been made from the weights before that rounding.
    reference_grid: Grid
    # It takes `reference` into QUANT's basis, with no rotation.
    frame: Frame

    @cached_property
    def least_size(self) -> float:
        """The RMS that a fainter row counts as, since quantizers put a floor on scales."""
        rows = self.frame(self.reference, sample_rows(len(self.reference), 16))
        typical = float(rows.norm(dim=1).nanmedian()) / rows.shape[1] ** 0.5
        return thresholds.FAINTEST_ROW * (typical if typical > TINY**0.5 else TINY**0.5)

    @cached_property
    def tolerance(self) -> Tensor:
        """The share of a weight's size that it may be off by, on top of half a step."""
        gaps = (grid.relative_step for grid in (self.grid, self.reference_grid) if grid.bits < 16)
        return (self.frame.slack + sum(gaps) / 2).clamp(max=HUGE)

    @property
    def cell(self) -> int:
        return self.grid.width if self.grid.width <= _WIDEST_CELL else _CELL


class Rows:
    """Some rows of a matrix. Steps are [rows, groups], for the groups that share a scale."""

    def __init__(self, matrix: Rounded, rows: slice | Tensor) -> None:
        self._matrix, self._rows = matrix, rows
        self.actual = matrix.actual[rows].float().contiguous()
        self.expected = matrix.frame(matrix.reference, rows)
        self.error, self.size = self.actual - self.expected, self.expected.abs()
        self._inputs, self._width = self.size.shape[1], matrix.grid.width
        # The narrowest step, and the uniform one that would cost as much as the format does.
        self.step, self.unit = self._steps()

    def excess(self) -> Tensor:
        """The part of each error that neither a float's own size nor 16-bit arithmetic explains."""
        return self.error.abs().addcmul_(self.size, self._matrix.tolerance, value=-1)

    def has_strays(self) -> bool:
        """Whether any weight is over a whole step off, clipped or not."""
        return not (cells(self.excess(), self._width).amax(2) <= self.unit).all()

    def spread(self, by_group: Tensor, width: int = 1) -> Tensor:
        """Repeat values [rows, groups] for each cell of `width` columns, or let them broadcast."""
        if by_group.shape[1] == 1 or width == self._width:
            return by_group
        if width == 1:
            return by_group[..., None].expand(-1, -1, self._width).flatten(1)[:, : self._inputs]
        return by_group[:, torch.arange(0, self._inputs, width) // self._width]

    @cached_property
    def clipped(self) -> Tensor:
        """1 for each weight that was cut off at the end of its scale's range, and 0 elsewhere."""
        if self._matrix.grid.steps is None:
            return torch.zeros_like(self.actual)
        groups, expected = cells(self.actual, self._width), cells(self.expected, self._width)
        least = self._peaks[..., None] / thresholds.DEEPEST_CLIP
        top = torch.maximum(groups.amax(2, keepdim=True), least)
        bottom = torch.minimum(groups.amin(2, keepdim=True), -least)
        # A weight is clipped if it lies past the range, and is stored as that end of it.
        within = expected.clamp(bottom, top)
        beyond = (expected - within).abs_() - self.step[..., None] / 2
        flags = beyond.sign_().clamp_(min=0).mul_(1 - (groups - within).abs_().sign_())
        return flags.nan_to_num_(0).flatten(1)[:, : self._inputs]

    def in_steps(self, counted: Tensor) -> tuple[Tensor, Tensor]:
        """The errors and the reference's weights in steps, with zeros where `counted` is 0."""
        weights = counted / self.spread(self.unit)
        return finite(self.error).mul_(weights).clamp_(-HUGE, HUGE), self.expected * weights

    @cached_property
    def _peaks(self) -> Tensor:
        return cells(self.size, self._width).amax(2)

    def _steps(self) -> tuple[Tensor, Tensor]:
        grid, theirs = self._matrix.grid, self._matrix.reference_grid
        least = self._matrix.least_size

        def row_size() -> Tensor:
            return (self.size.norm(dim=1, keepdim=True) / self._inputs**0.5).clamp_(min=least)

        if grid.steps is None:
            step = unit = row_size() * thresholds.PLAIN_STEP
        else:
            step = grid.steps[self._rows].nan_to_num(0)
            if grid.has_row_scales and (grid.kind == "int" or grid.bits < 8):
                # A damaged scale must not set the unit that its own damage is measured in.
                needed = self._peaks / grid.steps_to_peak
                step = step.clamp(needed / thresholds.STEP_SPREAD, needed * thresholds.STEP_SPREAD)
                step.clamp_(min=least / max(min(grid.steps_to_peak, _FOUR_BITS), 1))
            step = unit = step.clamp(min=least * 2**-10)
            if grid.kind == "float" and grid.bits < 8:
                unit = step * FP4_STEP
            elif grid.kind == "float":
                # FP8 has so much range that only a wrong scale makes typical weights underflow.
                step = torch.minimum(step, (thresholds.FAINTEST_ROW * row_size()).clamp_(min=least))
                unit = torch.maximum(step, row_size() * (FP8_STEP * grid.relative_step))
        if theirs.steps is not None:
            coarsest = theirs.steps[self._rows].amax(1, keepdim=True)
            step = step + coarsest
            unit = unit + torch.maximum(coarsest, row_size() * (FP8_STEP * theirs.relative_step))
        return step, unit
