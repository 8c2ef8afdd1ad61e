"""Codes that are stored several to a word."""

import torch
from torch import Tensor

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack_int32(packed: Tensor, bits: int, dim: int) -> Tensor:
    """Unsigned codes, lowest bits first, which makes `dim` longer by 32 / bits."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    codes = (packed.movedim(dim, -1).unsqueeze(-1) >> shifts) & (2**bits - 1)
    return codes.flatten(-2).movedim(-1, dim)


def pack_int32(codes: Tensor, bits: int, dim: int) -> Tensor:
    words = codes.movedim(dim, -1).unflatten(-1, (-1, 32 // bits)).long() << torch.arange(
        0, 32, bits
    )
    return words.sum(-1).to(torch.int32).movedim(-1, dim)
