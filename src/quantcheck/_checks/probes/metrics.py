"""A probe's inputs to a projection, and how the outputs are scored.

A probe is one row of zeros, which gives the bias; noise rows, which excite every input column;
rows that the reference really saw; and band rows, which each excite one run of columns.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks.probes.records import QuietBand
from quantcheck._metrics.activations import error_and_gain
from quantcheck._schema.measurements import ProbeScore

NOISE, REAL, BANDS = slice(1, 33), slice(33, 40), slice(40, None)
# A band wider than 128 columns, the usual group, would dilute a fault in one group.
_NARROWEST_BAND, _WIDEST_BAND, _ENOUGH_BANDS = 32, 128, 64
# A band's fault shows in all outputs alike, so of a wide projection a sample of them tells it.
_WIDEST_KEPT_WHOLE, _ENOUGH_OUTPUTS = 4096, 1024
_BF16_STEP = 2.0**-7
_TINY = 1e-20


@dataclass(frozen=True, slots=True)
class BandOutputs:
    """The output channels that are stored for the band rows, before `rotation` was applied."""

    stride: int = 1
    rotation: Tensor | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        """Project outputs [P, N] onto those channels."""
        if self.stride == 1:
            return outputs
        if self.rotation is None:
            return outputs * (
                torch.arange(outputs.shape[1], device=outputs.device) % self.stride == 0
            )
        axes = self.rotation[:: self.stride].to(outputs.device)
        return outputs @ axes.T @ axes


def band_stride(outputs: int) -> int:
    """Return the stride of the output channels to store for band rows.

    It is odd, so that it does not fall in step with heads, blocks or packed words.
    """
    return 1 if outputs <= _WIDEST_KEPT_WHOLE else outputs // _ENOUGH_OUTPUTS | 1


def probe_rows(real: Tensor, generator: torch.Generator) -> Tensor:
    """Build a probe's inputs [P, K] from a sample of real inputs [N, K]."""
    real = real.float().nan_to_num(0, 0, 0)
    sizes = real.norm(dim=1, keepdim=True).clamp(min=_TINY)
    channels = (real * (sizes.median() / sizes).clamp(max=1)).square().mean(0).sqrt()
    if channels.any():
        channels = channels.clamp(max=thresholds.LOUDEST_CHANNEL * channels[channels > 0].median())
    else:
        channels = torch.ones_like(channels)
    bands = band_columns(real.shape[1])
    rows = torch.zeros(BANDS.start + len(bands), real.shape[1])
    rows[NOISE] = torch.randn(rows[NOISE].shape, generator=generator) * channels
    signs = torch.randn(real.shape[1], generator=generator).sign()
    for row, (start, stop) in enumerate(bands, start=BANDS.start):
        rows[row, start:stop] = (signs * channels)[start:stop]
    rows[REAL] = real[torch.linspace(0, len(real) - 1, REAL.stop - REAL.start).long()]
    return rows


def band_columns(width: int, count: int | None = None) -> list[tuple[int, int]]:
    """Return each band's columns: a power of two, so that no quantization group straddles two.

    `count` is how many a recorded probe has. Recordings of format 1 never have more than 64.
    """
    most = count or max(_ENOUGH_BANDS, math.ceil(width / _WIDEST_BAND))
    size = _NARROWEST_BAND
    while size * most < width:
        size *= 2
    return [(start, min(start + size, width)) for start in range(0, width, size)]


def white_rows(rows: Tensor) -> Tensor:
    """Return a probe's zero row, then noise of equal size in every channel."""
    noise = torch.randn(8, rows.shape[1], generator=torch.Generator().manual_seed(0))
    noise = noise.to(rows.device)
    return torch.cat([rows[:1], rows[0] + noise * (rows[NOISE] - rows[0]).square().mean().sqrt()])


def band_rows(rows: Tensor) -> Tensor:
    """Return a probe's zero row, then one of its noise rows cut into bands, in any basis."""
    bands = band_columns(rows.shape[1])
    cut = rows[0].repeat(1 + len(bands), 1)
    for row, (start, stop) in enumerate(bands, start=1):
        cut[row, start:stop] = rows[NOISE.start, start:stop]
    return cut


def quietest_band(rows: Tensor, outputs: Tensor, reference: Tensor) -> QuietBand:
    """Find the band that passes least, from `band_rows`, their outputs and the reference's."""

    def shares(bands: Tensor, zero: Tensor) -> Tensor:
        sizes = (bands - zero.nan_to_num(0)).norm(dim=1)
        return sizes / sizes.median().clamp(min=_TINY)

    passed = shares(outputs[1:], outputs[0])
    band = int(passed.argmin())
    return QuietBand(
        band=band_columns(rows.shape[1])[band],
        passed=float(passed[band]),
        fed=float(shares(rows[1:], rows[0])[band]),
        least_in_reference=float(shares(reference[BANDS], reference[0]).min()),
    )


def amplification(
    rows: Tensor, outputs: Tensor, white: Tensor, white_outputs: Tensor
) -> tuple[float, float]:
    """How much less a projection passes of its noise rows, and real rows, than of white noise.

    Rounding the weights adds error to all inputs alike, so relative to the output it grows by this
    factor. A wrong scale changes both sides of the ratio, and can't excuse itself.
    """

    def passed(inputs: Tensor, outputs: Tensor, part: slice) -> Tensor:
        given = (outputs[part] - outputs[0].nan_to_num(0)).norm(dim=1)
        return (given / (inputs[part] - inputs[0]).norm(dim=1)).nanmedian()

    of_white = passed(white, white_outputs, slice(1, None))
    noise, real = (
        float((of_white / passed(rows, outputs, part)).nan_to_num(1, 1)) for part in (NOISE, REAL)
    )
    return noise, real


def score_outputs(
    actual: Tensor, expected: Tensor, in_features: int, known: BandOutputs | None = None
) -> ProbeScore:
    """Compare a projection's outputs [P, N] with the reference's."""
    actual, expected = actual.float(), expected.float()
    bias = expected[0]
    # A dynamic activation scale is 0 for a row of zeros, and some kernels divide by it.
    actual_bias = actual[0] if actual[0].isfinite().all() else bias
    signal = expected - bias
    difference = actual - actual_bias - signal
    if known:
        difference[BANDS] = known(difference[BANDS])
    # Beside a large bias, the output's own rounding can exceed the signal.
    difference = difference.sign() * (difference.abs() - 2 * _BF16_STEP * bias.abs()).clamp(min=0)
    kept = _keeps_massive_activation(difference[REAL], signal[REAL])
    for part in (NOISE, BANDS):
        signal[part].masked_fill_(kept, 0)
        difference[part].masked_fill_(kept, 0)

    error, gain = error_and_gain((signal + difference)[NOISE], signal[NOISE])
    row_errors, row_shifts = _by_part(difference[NOISE].T, signal[NOISE].T)
    band_errors, band_shifts = _by_part(difference[BANDS], signal[BANDS])
    real_size = signal[REAL].norm(dim=1).clamp(min=_TINY)[:, None]
    real_errors, real_shifts = _by_part(difference[REAL] / real_size, signal[REAL] / real_size)
    band = int(band_shifts.abs().argmax())
    typical = thresholds.LEAST_BIAS * signal[NOISE].norm(dim=1).median()
    return ProbeScore(
        error=error,
        gain=gain,
        row=int(row_errors.argmax()),
        row_error=float(row_errors.max()),
        row_gain_shift=float(row_shifts.abs().max()),
        band=band_columns(in_features, len(band_shifts))[band],
        band_error=float(band_errors.max()),
        band_gain=1 + float(band_shifts[band]),
        real_error=float(real_errors.median()),
        real_gain=1 + float(real_shifts.median()),
        bias_error=float((actual_bias - bias).norm() / bias.norm().maximum(typical).clamp(_TINY)),
    )


def _keeps_massive_activation(difference: Tensor, signal: Tensor) -> Tensor:
    """Mask the few outputs that write a massive activation on real rows, and still do.

    A calibrated quantizer gives up such a row's other weights to keep that value, so noise says
    nothing of its health.
    """
    peaks = signal.abs().amax(0)
    massive = peaks > thresholds.MASSIVE_PEAK * peaks.median()
    are_few = massive.float().mean() <= thresholds.MOST_MASSIVE_SHARE
    return (
        massive
        & are_few
        & (difference.norm(dim=0) < thresholds.MASSIVE_KEPT_WITHIN * signal.norm(dim=0))
    )


def _by_part(difference: Tensor, signal: Tensor) -> tuple[Tensor, Tensor]:
    """Return the relative error and the shift in gain of each row of [P, M].

    A part smaller than the typical one is judged against the typical one: formats that share a
    scale between rows round small rows coarsely, and small rows matter less.
    """
    sizes = signal.norm(dim=1).clamp(min=_TINY)
    against = sizes.clamp(min=sizes.median())
    along = (difference * (signal / sizes[:, None])).sum(1)
    return difference.norm(dim=1) / against, along / against
