"""The error that a static scale causes in some activations."""

import torch
from torch import Tensor

from quantcheck._checkpoint.schemes import FP8_MAX
from quantcheck._checks.scales.records import ScaleErrors, StaticScale

_INT8_STEPS = 255
_TINY = 1e-30


def token_sums(values: Tensor, scale: StaticScale) -> Tensor:
    """Return [T, 5] for activations [T, C].

    The columns are the squared size, the squared errors of clipping, of rounding, and of rounding
    with a scale that fits these activations, and the peak.
    """
    values = values.float()
    kept, peaks = values.clamp(scale.low, scale.high), values.abs().amax(1)
    fitted = peaks.max().clamp(min=_TINY)
    half_range = (scale.high - scale.low) / 2
    errors = (
        values,
        values - kept,
        kept - _rounded(kept, half_range, is_integer=scale.is_integer),
        values - _rounded(values, fitted, is_integer=scale.is_integer),
    )
    return torch.stack([*(error.square().sum(1) for error in errors), peaks], 1)


def scale_errors(scale: StaticScale, by_rank: list[Tensor]) -> ScaleErrors:
    """Summarize each rank's `token_sums`. A rank may hold a part of every token's channels."""
    stacked = torch.stack(by_rank)
    sums = stacked[..., :4].sum(0)
    sums = sums[(sums[:, 0] > 0) & sums.isfinite().all(1)]
    clipping, rounding, fitted = (sums[:, 1:] / sums[:, :1]).sqrt().mean(0).nan_to_num(0).tolist()
    return ScaleErrors(
        scale=scale,
        peak=float(stacked[..., 4].nan_to_num(0, 0, 0).max()),
        clipping=clipping,
        rounding=rounding,
        fitted_rounding=fitted,
        pooled_clipping=float((sums[:, 1].sum() / sums[:, 0].sum()).sqrt().nan_to_num(0)),
    )


def _rounded(values: Tensor, half_range: float | Tensor, *, is_integer: bool) -> Tensor:
    if is_integer:
        step = 2 * half_range / _INT8_STEPS
        return (values / step).round() * step
    step = half_range / FP8_MAX
    return (values / step).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * step
