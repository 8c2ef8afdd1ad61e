"""The rotation and scale between two models' residual streams, solved from their embeddings."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from quantcheck import _thresholds as thresholds
from quantcheck._metrics.activations import error_and_gain

_LEAST_EMBEDDING_ROWS = 2048


@dataclass(frozen=True, slots=True)
class ResidualMap:
    """QUANT's residual stream is the reference's, times `rotation` [H, H], times `scale`."""

    rotation: Tensor | None = None
    scale: float = 1.0

    def on(self, device: torch.device) -> "ResidualMap":
        return ResidualMap(None if self.rotation is None else self.rotation.to(device), self.scale)

    def rotate(self, rows: Tensor) -> Tensor:
        """Rotate rows [N, H] into QUANT's basis, without the scale."""
        rows = rows.float()
        return rows if self.rotation is None else rows @ self.rotation.to(rows.device)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.rotate(rows) * self.scale


def centred(rows: Tensor) -> Tensor:
    """Subtract each row's mean, as quantizers do to an embedding before they rotate it."""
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
        """Return the map with its open directions solved from more rows [N, H], weighted alike."""
        assert self.map.rotation is not None
        source, target = (normalize(rows.double().nan_to_num(0, 0, 0)) for rows in (source, target))
        within = solve_rotation(source @ self.open_from, target @ self.open_to).map.rotation
        assert within is not None
        change = self.open_from @ (within.double() - torch.eye(len(within))) @ self.open_to.T
        return ResidualMap(self.map.rotation + change.float(), self.map.scale)


def solve_rotation(source: Tensor, target: Tensor) -> Fit:
    """Orthogonal Procrustes with a scale: the map that takes rows [N, H] closest to `target`."""
    left, singular, right = torch.linalg.svd(source.double().T @ target.double())
    scale = singular.sum() / source.double().square().sum()
    is_open = singular < thresholds.OPEN_DIRECTION * singular.mean()
    return Fit(
        ResidualMap((left @ right).float(), float(scale)), left[:, is_open], right[is_open].T
    )


def embedding_sample_size(hidden_size: int) -> int:
    """The number of embedding rows to solve from. A rotation needs more than `hidden_size`."""
    return max(_LEAST_EMBEDDING_ROWS, 2 * hidden_size)


def find_residual_map(
    actual: Tensor,
    expected: Tensor,
    *,
    more_rows: Callable[[Fit], list[tuple[Tensor, Tensor]]],
    projection_errors: Callable[[ResidualMap], Iterable[float]],
) -> tuple[ResidualMap, Tensor]:
    """Solve the map from the reference's embedding rows `expected` [N, H] to QUANT's `actual`.

    `more_rows` gives pairs of the reference's and QUANT's rows [M, H] from the projections, for
    the directions that the embeddings leave open. The map is taken only if it lowers
    `projection_errors`, the relative errors of some projections under a map. Otherwise a damaged
    embedding would be explained away, and every healthy layer blamed.

    Returns the map, and the rows that it takes to `actual`: `expected`, centred if QUANT's were.
    """

    def complete(fit: Fit) -> ResidualMap:
        pairs = more_rows(fit) if fit.open_from.shape[1] else []
        return fit.completed(*map(torch.cat, zip(*pairs, strict=True))) if pairs else fit.map

    def mean_error(candidate: tuple[ResidualMap, Tensor]) -> float:
        errors = projection_errors(candidate[0])
        # The cap keeps one broken projection, or a NaN, from outvoting the rest.
        return statistics.fmean([error if error < 1 else 1 for error in errors] or [1])

    identity, suggestion = (ResidualMap(), expected), _suggested_map(actual, expected, complete)
    return min(identity, suggestion, key=mean_error) if suggestion else identity


def _suggested_map(
    actual: Tensor, expected: Tensor, complete: Callable[[Fit], ResidualMap]
) -> tuple[ResidualMap, Tensor] | None:
    """A map other than the identity that fits the embeddings, and the rows that it maps from."""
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
