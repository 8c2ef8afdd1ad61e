"""Codes that are stored several to a word."""

import torch
from torch import Tensor


def unpack_int32(packed: Tensor, bits: int, dim: int) -> Tensor:
    """Unsigned codes, lowest bits first, which makes `dim` longer by 32 / bits."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    codes = (packed.movedim(dim, -1).unsqueeze(-1) >> shifts) & (2**bits - 1)
    return codes.flatten(-2).movedim(-1, dim)
