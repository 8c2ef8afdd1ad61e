"""A matrix's profile: the size of each row and column, and a few random sums of all of it.

A model has thousands of experts, so this is what a recording keeps of their projections. It is
about a 250th of the matrix, and shows a wrong scale, row or group, and scrambled weights.
"""

from dataclasses import dataclass

import torch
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
    """Of a matrix [inner, stream]: an expert's own channels by those of the residual stream."""

    inner: Tensor
    stream: Tensor
    sums: Tensor

    def packed(self) -> Tensor:
        return torch.cat([self.inner, self.stream, self.sums]).bfloat16()

    @classmethod
    def unpacked(cls, packed: Tensor, inner: int) -> "Profile":
        count = SUMS_ACROSS**2
        return cls(*packed.float().split([inner, len(packed) - inner - count, count]))


def profile(matrix: Tensor, inner_mix: Tensor, stream_mix: Tensor) -> Profile:
    """Each mix is random, with `SUMS_ACROSS` columns."""
    squares = matrix.square()
    sums = inner_mix.T @ (matrix @ stream_mix)
    return Profile(squares.sum(1).sqrt(), squares.sum(0).sqrt(), sums.flatten())


def moved_factors(
    up: Tensor, down: Tensor, up_before: Tensor, down_before: Tensor
) -> Tensor | None:
    """What smoothing has moved into each inner channel of up, out of down. None if nothing."""
    into, out_of = (up / up_before).log(), (down / down_before).log()
    moved, left = (it.nan_to_num(0, 0, 0).abs().median() for it in (into, into + out_of))
    if moved > thresholds.SAME_SCALE and left < thresholds.CANCELLED_SHARE * moved:
        return into.nan_to_num(0, 0, 0).exp()
    return None


def score_profile(
    actual: Profile, expected: Profile, *, writes: bool, is_rotated: bool
) -> ProbeScore:
    """A projection that `writes` to the stream has its outputs there."""
    error, gain = error_and_gain(actual.sums, expected.sums)
    stream = expected.stream
    if is_rotated:
        # The stream's channels no longer line up, and only one that is erased can be told.
        usual = actual.stream.median()
        is_used = stream.min() > thresholds.USED_BAND * stream.median()
        is_erased = (actual.stream < thresholds.ERASED_BAND * usual) & is_used
        stream = actual.stream.where(~is_erased, usual)
    sides = [(actual.inner, expected.inner), (actual.stream, stream)]
    outputs, inputs = reversed(sides) if writes else sides
    rows = _shifts(*outputs)
    bands = _shifts(*(pad(it, (0, -len(it) % _BAND)).view(-1, _BAND).norm(dim=1) for it in inputs))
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
    """A part that is smaller than the typical one is judged against the typical one."""
    return (actual - expected) / expected.clamp(min=expected.median()).clamp(min=_TINY)
