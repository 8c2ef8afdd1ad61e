"""Errors between activations, token by token.

One token's activations can be a thousand times another's, so a norm over all tokens would measure
that token alone. Every figure here is taken for each token first.
"""

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._schema.measurements import Deviation

_TINY = 1e-20


def token_errors(actual: Tensor, expected: Tensor, before: Tensor | None = None) -> Tensor:
    """Each token's relative error, gain, and error relative to all of `expected`.

    The result is [T, 3], from activations [T, H]. With `before`, the first two are about the
    update that leads from there to `expected`.
    """
    expected = expected.float()
    difference = actual.float() - expected
    signal = expected if before is None else expected - before.float()
    whole = expected.norm(dim=-1).clamp(min=_TINY)
    size = torch.maximum(signal.norm(dim=-1), thresholds.SMALLEST_UPDATE * whole)
    error = difference.norm(dim=-1)
    gain = 1 + (difference / size[:, None] * (signal / size[:, None])).sum(-1)
    return torch.stack([error / size, gain, error / whole], dim=1)


def summarize(errors: Tensor) -> Deviation:
    """The medians of `token_errors`. A token that is not finite counts as infinitely wrong."""
    error, gain = errors[:, :2].nan_to_num(torch.inf, torch.inf, torch.inf).unbind(1)
    return Deviation(median=float(error.median()), gain=float(gain.median()))


def channel_shares(difference: Tensor) -> Tensor:
    """Each channel's share [H] of a token's squared error [T, H], averaged over tokens.

    A token that is not finite has all of its error in the channels that are not.
    """
    difference = difference.float()
    broken = ~difference.isfinite()
    difference = torch.where(broken.any(-1, keepdim=True), broken.float(), difference)
    # Scaled first, since the square of a wild value would overflow.
    squares = (difference / difference.abs().amax(-1, keepdim=True).clamp(min=_TINY)).square()
    shares = (squares / squares.sum(-1, keepdim=True).clamp(min=_TINY)).sum(0)
    return shares / shares.sum().clamp(min=_TINY)


def worst_channels(difference: Tensor, count: int) -> list[tuple[int, float]]:
    """The `count` channels with the largest `channel_shares`, as (channel, share)."""
    shares, channels = channel_shares(difference).topk(min(count, difference.shape[1]))
    pairs = zip(channels.tolist(), shares.tolist(), strict=True)
    return [(channel, share) for channel, share in pairs if share > 0]


def error_and_gain(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Relative error of a whole tensor, and the factor on `expected` that fits `actual` best."""
    actual, expected = actual.float(), expected.float()
    difference, size = actual - expected, expected.norm().clamp(min=_TINY)
    return float(difference.norm() / size), 1 + float((difference * (expected / size)).sum() / size)
