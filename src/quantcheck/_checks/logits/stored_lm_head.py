"""Rebuild the reference's logits from its last hidden states and its stored `lm_head`."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

TOKENS_AT_ONCE = 256
# What follows `lm_head`: the soft cap, if any, and the scale.
SoftCapAndScale = tuple[float | None, float]


@dataclass(frozen=True, slots=True)
class StoredLMHead:
    """A recorded `lm_head`, whose blocks of rows go from main memory to the device one by one."""

    blocks: list[Tensor]
    bias: Tensor | None
    soft_cap: float | None
    scale: float
    # Added last, and in its own dtype: -inf for the tokens that the model suppresses.
    offset: Tensor | None = None

    @classmethod
    def of(cls, tensors: dict[str, Tensor], finish: SoftCapAndScale) -> Self:
        """Build it from a recording's numbered blocks of rows, and perhaps "bias" and "offset"."""
        blocks = [tensors[name] for name in sorted(tensors) if name.isdigit()]
        return cls(blocks, tensors.get("bias"), *finish, tensors.get("offset"))

    def logits(self, hidden: Tensor, spent: Tensor | None = None) -> Tensor:
        """Compute logits [T, V], in the dtype and order of operations that the engine used.

        They are written over `spent`, an earlier result with no fewer rows, to spare fresh pages.
        """
        hidden = hidden.to(self.blocks[0].dtype)
        sizes = [len(block) for block in self.blocks]
        biases = [None] * len(sizes) if self.bias is None else self.bias.to(hidden).split(sizes)
        rows = len(hidden)
        dtype = hidden.dtype if self.offset is None else self.offset.dtype
        logits = hidden.new_empty(rows, sum(sizes), dtype=dtype) if spent is None else spent[:rows]
        for part, weight, bias in zip(logits.split(sizes, 1), self.blocks, biases, strict=True):
            part.copy_(functional.linear(hidden, weight.to(hidden), bias))
        if self.soft_cap is not None:
            logits = torch.tanh(logits / self.soft_cap) * self.soft_cap
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.offset is None else logits.add_(self.offset.to(logits.device))
