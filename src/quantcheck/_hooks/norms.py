"""A norm's gain and offset for each channel, measured by calling it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantcheck._hooks.adapter import ModelAdapter


@dataclass(frozen=True, slots=True)
class Affine:
    """A norm's gain and offset. They are measured, so Gemma's 1 + w needs no special case."""

    gain: Tensor
    offset: Tensor

    def __call__(self, normalized: Tensor) -> Tensor:
        return normalized.float() * self.gain.to(normalized.device) + self.offset.to(
            normalized.device
        )

    def undo(self, rows: Tensor) -> Tensor:
        """Recover the normalized values [T, H] from the norm's outputs."""
        return ((rows.float() - self.offset) / self.gain).nan_to_num(0, 0, 0)

    def stacked(self) -> Tensor:
        return torch.stack([self.gain, self.offset])


def measure_norm(adapter: ModelAdapter, norm: nn.Module) -> Affine:
    # Alternating signs have mean 0 and RMS 1, so any kind of norm leaves them as they are.
    signs = 1.0 - 2 * (torch.arange(len(norm.get_parameter("weight"))) % 2)
    output = norm(torch.stack([signs, -signs]).to(adapter.device, adapter.dtype))
    up, down = (output[0] if isinstance(output, tuple) else output).float().cpu()
    return Affine(gain=(up - down) / 2 * signs, offset=(up + down) / 2)
