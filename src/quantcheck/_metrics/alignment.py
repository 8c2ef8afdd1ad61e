"""The map between two models' residual streams, from their embeddings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from quantcheck import _thresholds as thresholds
from quantcheck._metrics.activations import error_and_gain


@dataclass(frozen=True, slots=True)
class ResidualMap:
    """QUANT's stream is the reference's, times `rotation` [H, H], times `scale`."""

    rotation: Tensor | None = None
    scale: float = 1.0

    def on(self, device: torch.device) -> "ResidualMap":
        return ResidualMap(None if self.rotation is None else self.rotation.to(device), self.scale)

    def turn(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        return rows if self.rotation is None else rows @ self.rotation.to(rows.device)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.turn(rows) * self.scale


def centred(rows: Tensor) -> Tensor:
    """Quantizers take each embedding's mean out before they rotate it."""
    rows = rows.float()
    return rows - rows.mean(-1, keepdim=True)


@dataclass(frozen=True, slots=True)
class Fit:
    """A map, and the directions [H, K] on each side that the rows it was fitted to leave open.

    Centred embeddings have nothing along the all-ones direction, so its sign is always open.
    """

    map: ResidualMap
    open_from: Tensor
    open_to: Tensor

    def completed(self, source: Tensor, target: Tensor) -> ResidualMap:
        """With those directions solved from other rows [N, H], each counted equally."""
        assert self.map.rotation is not None
        source, target = (normalize(it.double().nan_to_num(0, 0, 0)) for it in (source, target))
        left, _, right = torch.linalg.svd((source @ self.open_from).T @ (target @ self.open_to))
        change = self.open_from @ (left @ right - torch.eye(len(left))) @ self.open_to.T
        return ResidualMap(self.map.rotation + change.float(), self.map.scale)


def solve_rotation(source: Tensor, target: Tensor) -> Fit:
    """Orthogonal Procrustes with a scale: the map that takes rows [N, H] closest to `target`."""
    left, singular, right = torch.linalg.svd(source.double().T @ target.double())
    scale = singular.sum() / source.double().square().sum()
    is_open = singular < thresholds.OPEN_DIRECTION * singular.mean()
    return Fit(
        ResidualMap((left @ right).float(), float(scale)), left[:, is_open], right[is_open].T
    )


def suggested_map(
    actual: Tensor, expected: Tensor, complete: Callable[[Fit], ResidualMap]
) -> tuple[ResidualMap, Tensor] | None:
    """A map other than the identity, and the reference's rows that it takes to QUANT's."""
    error, gain = error_and_gain(actual, expected)
    if not math.isfinite(error) or (
        error < thresholds.SAME_TABLE and abs(gain - 1) < thresholds.SAME_SCALE
    ):
        return None
    if gain > 0 and error_and_gain(actual, expected * gain)[0] < thresholds.SAME_TABLE:
        return ResidualMap(scale=gain), expected
    fits = [(solve_rotation(source, actual), source) for source in (centred(expected), expected)]
    errors = [error_and_gain(actual, fit.map(source))[0] for fit, source in fits]
    fit, source = fits[errors.index(min(errors))]
    is_close = min(errors) < thresholds.SAME_TABLE and fit.map.scale > 0
    return (complete(fit), source) if is_close else None
