"""The map between two models' residual streams, from their embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class StreamMap:
    """QUANT's stream is the reference's, times `rotation` [H, H], times `scale`."""

    rotation: Tensor | None = None
    scale: float = 1.0

    def turn(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        return rows if self.rotation is None else rows @ self.rotation.to(rows.device)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.turn(rows) * self.scale


def centred(rows: Tensor) -> Tensor:
    """Quantizers take each embedding's mean out before they rotate it."""
    rows = rows.float()
    return rows - rows.mean(-1, keepdim=True)


def solve_rotation(source: Tensor, target: Tensor) -> StreamMap:
    """Orthogonal Procrustes with a scale: the map that takes rows [N, H] closest to `target`."""
    left, singular, right = torch.linalg.svd(source.double().T @ target.double())
    scale = singular.sum() / source.double().square().sum()
    return StreamMap((left @ right).float(), float(scale))
