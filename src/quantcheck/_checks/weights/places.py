"""From the rows and columns that are off to a place in a matrix, and what has happened there."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from quantcheck import _thresholds as thresholds
from quantcheck._checks.weights.chunks import TINY, cells, finite, sample_rows, share
from quantcheck._checks.weights.frames import misfit
from quantcheck._checks.weights.records import Change, Errors, Place, Span

_MOST_RUNS = 16
_ROWS_TOGETHER = 32


def crossing(rows: Tensor, columns: Tensor, width: int) -> tuple[Tensor | None, Tensor | None]:
    """Where these rows and columns cross, in whole cells. A side that is hit all along is None."""

    def whole(in_cells: Tensor) -> Tensor:
        return in_cells.repeat_interleave(width)[: len(columns)]

    in_cells = cells(columns[None], width).any(2)[0]
    are_rows_spread = share(cells(rows[None], _ROWS_TOGETHER).any(2)) > 0.5 and rows.sum() > 8
    if are_rows_spread and share(rows) >= share(columns):
        return None, columns | whole(cells(columns[None].float(), width).mean(2)[0] > 0.5)
    if share(in_cells) > 0.5 and share(columns) >= share(rows):
        return rows, None
    return rows, whole(in_cells) if columns.sum() > 1 else columns


def place_of(
    actual: Tensor, expected: Tensor, rows: Tensor | None = None, columns: Tensor | None = None
) -> Place:
    """Describe some weights, which are at these flagged rows and columns."""
    change, gain, error = change_of(actual, expected)
    return Place(rows=_span(rows), columns=_span(columns), change=change, gain=gain, error=error)


def change_of(actual: Tensor, expected: Tensor) -> tuple[Change, float, float]:
    """What has become of some weights, with their gain and their relative error."""
    if not actual.isfinite().all():
        return "non-finite", math.nan, math.nan
    actual, expected = actual.double().flatten(), expected.double().flatten()
    size = max(float(expected @ expected), TINY)
    gain, error = float(actual @ expected) / size, float((actual - expected).norm()) / size**0.5
    if not actual.any():
        return "zeroed", 0.0, error
    is_multiple = (actual - gain * expected).norm() < thresholds.MULTIPLE_WITHIN * actual.norm()
    return ("gain" if is_multiple and abs(gain - 1) > error / 2 else "differs"), gain, error


def lost_matrix(actual: Tensor, expected: Tensor) -> Errors | None:
    """The errors of rows [N, inputs] that no factors on rows or on columns account for."""
    unaligned = 1 - thresholds.ALIGNED_COSINE**2
    if misfit(actual, expected) <= unaligned or misfit(actual.T, expected.T) <= unaligned:
        return None
    change, gain, error = change_of(actual, expected)
    return Errors(lost=change, gain=gain, error=error, is_nearest=False)


def vector_error(ours: Tensor, theirs: Tensor) -> tuple[float, int, float]:
    """A flat tensor's relative error, its worst element, and that element's relative error."""
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if is_same.all():
        return 0.0, 0, 0.0
    difference = finite(ours - theirs).abs().masked_fill(is_same, 0)
    # llm-compressor rounds a norm that adds 1 to its weight as 1 + w, which is then exact.
    if (1 + ours).bfloat16().float().equal(1 + ours):
        difference = (difference - thresholds.DTYPE_ROUNDING * (1 + ours).abs()).clamp(min=0)
    theirs = theirs.nan_to_num(0, 0, 0)
    size = max(float(theirs.double().norm()), TINY**0.5)
    errors = difference / theirs.abs().clamp(min=size / len(theirs) ** 0.5)
    total = float(torch.linalg.vector_norm(difference.double()))
    return total / size, int(errors.argmax()), float(errors.max())


def has_same_sizes(actual: Tensor, expected: Tensor) -> bool:
    """Whether the norms of QUANT's rows, or columns, follow the reference's one by one."""
    actual, expected = (finite(norms).clamp(min=TINY).log() for norms in (actual, expected))
    level = (actual - expected).median()
    left, spread = (actual - expected - level).abs(), (expected - expected.median()).abs()
    return bool(level.abs() < thresholds.SAME_SIZE and left.median() < spread.median() / 2)


def is_sparse(rows: Tensor) -> bool:
    """Whether a few of these rows [N, inputs] all have the zeros that pruning would leave."""
    filled = rows[sample_rows(len(rows), 8)].sign().abs_().mean(1)
    return bool(filled.amax() <= 1 - thresholds.PRUNED_ZEROS)


def zero_columns(matrix: Tensor, sample: Tensor) -> Tensor:
    """Flag the columns that are all zeros. Only those that are so in `sample` are read whole."""
    flags = sample.abs().amax(0) == 0
    if flags.any():
        flags[flags.clone()] = matrix[:, flags].abs().amax(0) == 0
    return flags


def _span(flags: Tensor | None) -> Span | None:
    if flags is None or flags.all():
        return None
    edges = functional.pad(flags.to(torch.int8), (1, 1)).diff().nonzero().view(-1, 2)
    return Span(count=int(flags.sum()), runs=edges[:_MOST_RUNS].tolist())
