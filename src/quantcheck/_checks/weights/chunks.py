"""How a matrix is cut up: into chunks of rows, a sample of rows, and cells along each row."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

TINY = 1e-30
# Its square, summed over a row, is still finite in float32.
HUGE = 1e12
# A chunk of about this many weights stays in the cache.
_CHUNK_WEIGHTS = 2**18
_SAMPLE_ROWS = 96


def row_chunks(rows: int, columns: int) -> Iterator[slice]:
    height = max(8, _CHUNK_WEIGHTS // columns)
    return (slice(start, start + height) for start in range(0, rows, height))


def sample_rows(rows: int, count: int = _SAMPLE_ROWS) -> slice:
    """About `count` rows from all over a matrix. An odd stride takes both of interleaved halves."""
    return slice(0, rows, (rows // count) | 1)


def cells(values: Tensor, width: int) -> Tensor:
    """Values [rows, columns] as [rows, cells, width]. The last cell is padded with zeros."""
    if spare := -values.shape[1] % width:
        values = functional.pad(values, (0, spare))
    return values.unflatten(1, (-1, width))


def finite(values: Tensor) -> Tensor:
    """Values in float32, with those that are wild or not finite made merely huge."""
    return values.float().nan_to_num(HUGE).clamp_(-HUGE, HUGE)


def quantile(values: Tensor, fraction: float) -> float:
    """The value that this fraction of `values` [N] is under. torch's own sorts them all."""
    return float(values.kthvalue(1 + int(fraction * len(values))).values)


def share(flags: Tensor) -> float:
    return float(flags.count_nonzero()) / max(1, flags.numel())
