"""What a recipe has moved between two projections: v_proj and o_proj, or up_proj and down_proj.

The first is the producer, and the second the writer. No stored tensor shows such a change, so it
is fitted to the producer's rows, and must then cancel in the writer's columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.grids import Grid
from quantcheck._checks.weights.chunks import TINY, cells, finite, share
from quantcheck._checks.weights.frames import WRITER

# No factor passes through these to a writer: their outputs go through a softmax or a gate.
_NO_PRODUCERS = frozenset({"q_proj", "k_proj", "gate_proj", "w1"})
_LARGEST_LOG, _UNCLIPPED_RANGE = 0.5, 0.85


@dataclass(frozen=True, slots=True)
class Heads:
    queries: int
    keys: int


@dataclass(frozen=True, slots=True)
class Gains:
    """The multiple of the reference's that fits each row best, or each column."""

    values: Tensor
    # What each fit leaves, over the size of QUANT's weights.
    residuals: Tensor
    # The weights that each rests on.
    length: int

    @classmethod
    def fitted(cls, actual: Tensor, expected: Tensor) -> "Gains":
        """Fit each of the rows [N, length]."""
        products = torch.linalg.vecdot(actual, expected)
        values = (products / expected.norm(dim=1).square()).nan_to_num(1, 1, 1)
        left = (1 - values * products / actual.norm(dim=1).square()).nan_to_num(1)
        return cls(values, left.clamp(0, 1).sqrt(), actual.shape[1])

    @classmethod
    def joined(cls, parts: "list[Gains]") -> "Gains":
        values = torch.cat([part.values for part in parts])
        return cls(values, torch.cat([part.residuals for part in parts]), parts[0].length)

    def about_median(self) -> "Gains":
        return Gains(
            self.values / self.values.median().clamp(min=TINY), self.residuals, self.length
        )

    @property
    def logs(self) -> Tensor:
        return self.values.clamp(min=TINY).log()

    @property
    def standard_errors(self) -> Tensor:
        return self.residuals / self.length**0.5

    @property
    def is_moved(self) -> Tensor:
        """Which gains are further from 1 than rounding puts them."""
        least = thresholds.MOVED_ERRORS * self.standard_errors
        return self.logs.abs() > least.clamp(min=thresholds.ARITHMETIC_SLACK)


@dataclass(frozen=True, slots=True)
class Factors:
    """What smoothing has moved between a producer's rows and the columns that read them."""

    rows: Tensor
    columns: Tensor
    # How far each column's factor may be from the recipe's, as a share of it.
    slack: Tensor


def unclipped_gains(actual: Tensor, expected: Tensor, grid: Grid) -> Gains:
    """Fit rows [N, inputs] without the weights near the end of their group's range.

    AWQ's search clips those, which lowers a plain fit.
    """
    if grid.order is not None:
        actual, expected = actual[:, grid.order], expected[:, grid.order]
    first, groups = Gains.fitted(actual, expected), cells(actual, grid.width)
    scaled = cells(expected * first.values[:, None], grid.width) / _UNCLIPPED_RANGE
    is_within = (scaled < groups.amax(2, keepdim=True)) & (scaled > groups.amin(2, keepdim=True))
    is_within = is_within.flatten(1)[:, : actual.shape[1]]
    second = Gains.fitted(actual * is_within, expected * is_within)
    # A row that is damaged, or all at its ends, keeps its first fit.
    is_close = (second.logs - first.logs).abs() < _LARGEST_LOG
    return Gains(second.values.where(is_close, first.values), first.residuals, first.length)


def can_produce(role: str) -> bool:
    return role not in _NO_PRODUCERS and not WRITER.fullmatch(role)


def moved_factors(rows: Gains, columns: Gains, heads: Heads) -> Factors | None:
    """The factors on a producer's rows, if its writer's columns undo them. None if they don't."""
    feeds = _wiring(rows, columns, heads)
    if feeds is None:
        # A wrong gain on either matrix must not hide the factors that differ by channel.
        feeds = _wiring(rows.about_median(), columns.about_median(), heads)
    if feeds is None:
        return None
    # A row's own scale makes its gain the better estimate, unless that row is damaged.
    is_healthy = (rows.residuals**2 < 1 - thresholds.ALIGNED_COSINE**2) & (rows.values > 0)
    factors = rows.values[feeds].where(is_healthy[feeds], 1 / columns.values)
    factors = factors.where(factors.isfinite() & (factors > 0), 1)
    on_rows = torch.ones_like(rows.values).index_put((feeds,), factors)
    # Clipping and rounding to zero bias a gain, by up to about half of the error that they leave.
    slack = (thresholds.MOVED_ERRORS * rows.standard_errors + rows.residuals / 2)[feeds]
    return Factors(on_rows, 1 / factors, slack)


def head_rotations(actual: Tensor, expected: Tensor, head_size: int) -> Tensor:
    """Solve the rotation [heads, D, D] within each head of a v_proj, as SpinQuant's R2 makes."""
    actual, expected = (finite(rows).unflatten(0, (-1, head_size)) for rows in (actual, expected))
    left, _, right = torch.linalg.svd(expected.double() @ actual.double().mT)
    rotations: Tensor = (left @ right).float()
    return rotations


def _wiring(rows: Gains, columns: Gains, heads: Heads) -> Tensor | None:
    """Each column's row, in the wiring under which the columns undo the rows' factors, if any."""
    moved, undone = rows.logs.clamp(-_LARGEST_LOG, _LARGEST_LOG), -columns.logs
    is_moved = rows.is_moved

    def followed(feeds: Tensor) -> float:
        weights = (moved.square() * is_moved)[feeds]
        are_few = share(is_moved[feeds]) < thresholds.MOVED_SHARE
        if are_few and weights.amax() < thresholds.MOVED_FAR**2:
            return 0.0
        return float(weights[undone / moved[feeds] > 0.5].sum() / weights.sum())

    feeds = max(_wirings(len(moved), len(undone), heads), key=followed, default=None)
    return feeds if feeds is not None and followed(feeds) >= thresholds.FOLLOWED_SHARE else None


def _wirings(outputs: int, inputs: int, heads: Heads) -> Iterator[Tensor]:
    """The ways that a producer's rows may feed a writer, as each column's row."""
    rows = torch.arange(outputs)
    if outputs >= inputs:
        yield rows[-inputs:]
    if outputs == 2 * inputs:
        yield from (rows[:inputs], rows[1::2])
    if inputs % heads.queries or heads.queries % heads.keys:
        return
    head_size = inputs // heads.queries
    if heads.keys < heads.queries and outputs >= heads.keys * head_size:
        values = rows[-heads.keys * head_size :].view(heads.keys, head_size)
        yield values.repeat_interleave(heads.queries // heads.keys, dim=0).flatten()
    if outputs > inputs and outputs % heads.queries == 0:
        # Each head's values follow its keys, as in MLA's kv_b_proj and GPT-NeoX's fused layer.
        yield rows.view(heads.queries, -1)[:, -head_size:].flatten()
    if outputs < inputs and inputs % outputs == 0 and outputs % head_size == 0:
        # Some layers of a model have other numbers of heads than its config's.
        yield rows.view(-1, head_size).repeat_interleave(inputs // outputs, dim=0).flatten()
