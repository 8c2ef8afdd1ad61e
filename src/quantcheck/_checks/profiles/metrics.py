"""A matrix's profile: the size of each row and column, and a few random sums of all of it.

It shows a wrong scale, row or group, and scrambled weights.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from quantcheck import _thresholds as thresholds
from quantcheck._metrics.activations import error_and_gain
from quantcheck._schema.measurements import ProbeScore

SUMS_ACROSS = 16
_BAND = 32
_TINY = 1e-20


@dataclass(frozen=True, slots=True)
class Profile:
    """Norms and random sums of a matrix [intermediate channels, residual stream channels]."""

    inner: Tensor
    residual: Tensor
    sums: Tensor

    @classmethod
    def unpacked(cls, packed: Tensor, inner: int) -> "Profile":
        count = SUMS_ACROSS**2
        return cls(*packed.float().split([inner, len(packed) - inner - count, count]))


def profile(matrix: Tensor, inner_mix: Tensor, residual_mix: Tensor) -> Profile:
    """Profile a matrix. Each mix is random, with `SUMS_ACROSS` columns."""
    squares = matrix.square()
    sums = inner_mix.T @ (matrix @ residual_mix)
    return Profile(squares.sum(1).sqrt(), squares.sum(0).sqrt(), sums.flatten())


def moved_factors(
    up: Tensor, down: Tensor, up_before: Tensor, down_before: Tensor
) -> Tensor | None:
    """Return the factors that smoothing moved from down_proj into up_proj, or None if none."""
    into, out_of = (up / up_before).log(), (down / down_before).log()
    moved, left = (logs.nan_to_num(0, 0, 0).abs().median() for logs in (into, into + out_of))
    if moved > thresholds.SAME_SCALE and left < thresholds.CANCELLED_SHARE * moved:
        return into.nan_to_num(0, 0, 0).exp()
    return None


def score_profile(
    actual: Profile, expected: Profile, *, writes: bool, is_rotated: bool
) -> ProbeScore:
    """Compare two profiles. A projection that `writes` has its outputs in the residual stream."""
    error, gain = error_and_gain(actual.sums, expected.sums)
    residual = expected.residual
    if is_rotated:
        # Rotated channels no longer line up, and only one that is erased can be told.
        usual = actual.residual.median()
        is_used = residual.min() > thresholds.USED_BAND * residual.median()
        is_erased = (actual.residual < thresholds.ERASED_BAND * usual) & is_used
        residual = actual.residual.where(~is_erased, usual)
    axes = [(actual.inner, expected.inner), (actual.residual, residual)]
    outputs, inputs = reversed(axes) if writes else axes
    rows = _shifts(*outputs)
    bands = _shifts(
        *(pad(norms, (0, -len(norms) % _BAND)).view(-1, _BAND).norm(dim=1) for norms in inputs)
    )
    row, band = int(rows.abs().argmax()), int(bands.abs().argmax())
    return ProbeScore(
        error=error,
        gain=gain,
        row=row,
        row_error=abs(float(rows[row])),
        row_gain_shift=abs(float(rows[row])),
        band=(band * _BAND, min((band + 1) * _BAND, len(inputs[0]))),
        band_error=abs(float(bands[band])),
        band_gain=1 + float(bands[band]),
        real_error=error,
        real_gain=gain,
        bias_error=0.0,
    )


def _shifts(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each part's relative change. A part smaller than the median is judged against that."""
    return (actual - expected) / expected.clamp(min=expected.median()).clamp(min=_TINY)
