"""A matrix's rows, or its columns, as a sketch shows them: a norm and a few sums for each.

A line's error is an estimate from those few sums, and a large model has hundreds of millions of
lines. So each limit here is far out in the tail of what chance gives.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks.weights.chunks import HUGE, TINY, cells, quantile, share
from quantcheck._checks.weights.places import has_same_sizes, place_of
from quantcheck._checks.weights.records import Place, Side
from quantcheck._checks.weights.sketches import SUMS
from quantcheck._checks.weights.smoothing import Gains
from quantcheck._checks.weights.steps import NEAREST_RMS


@dataclass(frozen=True)
class Lines:
    # QUANT's sums [lines, S], and the reference's.
    actual: Tensor
    expected: Tensor
    # The variance that rounding to nearest gives a sum.
    variance: Tensor
    # Both models' norms, unless a rotation has changed what they measure.
    norms: tuple[Tensor, Tensor] | None
    # The weights in each line.
    length: int
    # The most that rounding enlarges a line by, if a few like weights dominate it.
    most_growth: float
    # The lines that are judged elsewhere.
    is_ignored: Tensor | None = None

    def times(self, gain: float) -> "Lines":
        """The lines with the reference's multiplied by a gain."""
        norms = self.norms and (self.norms[0], self.norms[1] * abs(gain))
        return replace(self, expected=self.expected * gain, norms=norms)

    @property
    def gain(self) -> float:
        """The typical line's multiple of the reference's."""
        return float(self._fits.nanmedian().nan_to_num(1, 1, 1))

    @property
    def relative_error(self) -> float:
        ratios = (self._errors / self._sizes)[self._sizes > 0]
        return float((ratios.median() / self._chance_at(0.5)).sqrt().nan_to_num(0))

    @cached_property
    def relative_noise(self) -> float:
        """The relative error that rounding to nearest gives the typical line."""
        return float((self.variance / self._sizes.clamp(min=TINY)).median().sqrt())

    @cached_property
    def coarseness(self) -> float:
        return self.coarseness_at(0.5)

    def coarseness_at(self, fraction: float) -> float:
        """A quantile of the lines' errors, as a multiple of what rounding to nearest gives."""
        ratios = (self._errors / self._noise)[self._judged(self._sizes > 0)]
        if not len(ratios):
            return 1.0
        return math.sqrt(quantile(ratios, fraction) / self._chance_at(fraction))

    @property
    def is_aligned(self) -> bool:
        """Whether most lines are positive multiples of the reference's, whatever each one's is."""
        cosines = torch.cosine_similarity(self.actual, self.expected, eps=TINY)
        return bool(cosines.median() > thresholds.ALIGNED_COSINE)

    @property
    def may_have_same_sizes(self) -> bool:
        return self.norms is None or has_same_sizes(*self.norms)

    @property
    def is_nearest(self) -> bool:
        """Whether nearly all lines are as close as rounding to nearest leaves them."""
        is_close = self._errors < thresholds.SKETCHED_LOUD**2 * self._noise
        is_fine = self.coarseness < thresholds.SKETCHED_NEAREST
        return is_fine and share(is_close) > thresholds.NEAREST_SHARE

    @property
    def is_well_above_step(self) -> Tensor:
        return self._sizes * NEAREST_RMS**2 > thresholds.WELL_ABOVE_STEP**2 * self._noise

    def gains(self) -> Gains:
        if self.norms is None:
            # A few sums may fit closely by chance.
            fitted, noise = Gains.fitted(self.actual, self.expected), self._noise / self._sizes
            residuals = torch.maximum(fitted.residuals, noise.nan_to_num(1).clamp(max=1).sqrt())
            return replace(fitted, residuals=residuals)
        # Rounding adds its variance to QUANT's squared norm.
        own = (self.norms[0].square() - self.variance).clamp(min=self.norms[0].square() / 4)
        values = (own.sqrt() / self.norms[1]).nan_to_num(1, 1, 1)
        residuals = (self.variance / own).nan_to_num(1).clamp(0, 1).sqrt()
        return Gains(values, residuals, min(self.length, thresholds.SKETCHED_GAIN_LENGTH))

    def strays(self) -> Tensor:
        """Flag the lines that are too far off for rounding to nearest."""
        is_off = self._errors > thresholds.SKETCHED_STRAY**2 * self._noise
        if self.norms:
            # Rounding adds its own variance to a line's norm, and clipping only takes from it.
            most = self.most_growth**2 * (self._sizes + thresholds.STEP_SPREAD**2 * self._noise)
            is_off |= self.norms[0].square() > most
        return self._judged(is_off | self.rescaled())

    def rescaled(self) -> Tensor:
        """Flag the lines that are a clean multiple of the reference's.

        Clipping an outlier makes a line that it dominates look like a smaller one.
        """
        gains, level = self.gains().values, max(1.0, self.coarseness) ** 2
        left = (self.actual - gains[:, None] * self.expected).square().mean(1)
        moved = (gains - 1).square() * self._sizes
        is_clean = left < thresholds.ROW_MULTIPLE_LEAVES * moved
        # With no norm to go by, the few sums must show it by themselves.
        least = thresholds.SKETCHED_LOUD**2 if self.norms else self._beyond_chance
        is_clear = moved > least * level * self._undamaged_noise
        is_far = (gains > max(self.most_growth, 1 + thresholds.RESCALED_COLUMN_SHIFT)) | (
            gains < thresholds.LOST_SHIFT
        )
        return self._judged(is_clean & is_clear & is_far)

    def bad_rows(self) -> Tensor:
        """Flag the rows that are too far off for calibration."""
        own = self.norms[0].square() if self.norms else self.actual.square().mean(1)
        level, sums = max(1.0, self.coarseness) ** 2, self.actual.shape[1]
        is_loud = self._errors > self._beyond_chance * level * self._undamaged_noise
        # Calibration adds error to a row, so one whose error leaves its norm alone was replaced.
        is_replaced = self._errors * sums > SUMS * self._sizes
        is_replaced &= own < thresholds.SKETCHED_REPLACED**2 * self._sizes
        is_shrunk = own < thresholds.SKETCHED_SHRUNK**2 * self._sizes
        is_wild = own > thresholds.WILD**2 * torch.maximum(self._sizes, self._sizes.median())
        # Too few sums can't tell a larger row from one that GPTQ has added error to.
        is_rescaled = self.rescaled() & ((own < self._sizes) | (own * sums > SUMS * self._sizes))
        return is_rescaled | (is_loud & (is_replaced | is_shrunk | is_wild))

    def bad_bands(self) -> Tensor:
        """Flag the runs of columns whose gain is off. GPTQ can bury any single column in error."""
        width = thresholds.COLUMN_RUN

        def typical(values: Tensor) -> Tensor:
            values = values.masked_fill(~self._judged(torch.tensor(True)), torch.nan)
            medians = cells(values[None], width)[0].nanmedian(1).values
            return medians.repeat_interleave(width)[: len(values)]

        gains = typical(self._fits)
        left = (self.actual - gains[:, None] * self.expected).square().mean(1) / self._sizes
        noise = torch.maximum(typical(left), typical(self._undamaged_noise / self._sizes))
        moved = (gains - 1).square() * (width * self.actual.shape[1])
        is_off = (gains - 1).abs() > thresholds.RESCALED_COLUMN_SHIFT
        is_off &= (moved > thresholds.SKETCHED_CHANCE * noise) & (
            typical(self.is_well_above_step.float()) > 0
        )
        is_off[len(is_off) // width * width :] = False
        return self._judged(is_off)

    def place(self, flags: Tensor, side: Side) -> Place:
        # A sum that was not finite has been made merely huge.
        actual = self.actual[flags].masked_fill(self.actual[flags].abs() >= HUGE, torch.nan)
        return place_of(actual, self.expected[flags], **{side: flags})

    def _judged(self, flags: Tensor) -> Tensor:
        flags = flags.expand(len(self.actual))
        return flags if self.is_ignored is None else flags & ~self.is_ignored

    @cached_property
    def _sizes(self) -> Tensor:
        """The squared norm of each of the reference's lines."""
        return self.norms[1].square() if self.norms else self.expected.square().mean(1)

    @cached_property
    def _errors(self) -> Tensor:
        return (self.actual - self.expected).square().mean(1)

    @cached_property
    def _fits(self) -> Tensor:
        return torch.linalg.vecdot(self.actual, self.expected) / self.expected.square().sum(1)

    @cached_property
    def _usual_noise(self) -> Tensor:
        """The variance that each line's sums would have with the typical line's relative step."""
        if self.norms is None:
            return self.variance.median().expand(len(self.variance))
        faintest = thresholds.FAINTEST_ROW**2 * self._sizes.median()
        return self.relative_noise**2 * self._sizes.clamp(min=faintest)

    @cached_property
    def _noise(self) -> Tensor:
        """The variance of a sum, with a floor for faint lines and for scales that were zeroed."""
        floor = self._usual_noise / thresholds.STEP_SPREAD**2
        return torch.maximum(self.variance, floor).clamp(min=TINY)

    @cached_property
    def _undamaged_noise(self) -> Tensor:
        """The same without what a scale that is too large has added, where the norms show that."""
        if self.norms is None:
            return self._noise
        growth = (self.norms[0].square() / self._sizes.clamp(min=TINY)).clamp(min=1)
        return torch.maximum(self._noise / growth, self._usual_noise / thresholds.STEP_SPREAD**2)

    @property
    def _beyond_chance(self) -> float:
        """The multiple of its variance that no line's squared error reaches by chance."""
        return thresholds.SKETCHED_CHANCE / self.actual.shape[1]

    def _chance_at(self, fraction: float) -> float:
        """A quantile of the mean of S squared standard normals, after Wilson and Hilferty."""
        variance = 2 / (9 * self.actual.shape[1])
        return float((1 - variance + NormalDist().inv_cdf(fraction) * variance**0.5) ** 3)
