"""One tensor of a safetensors file, mapped by its offset.

safetensors parses a file's whole header on each opening, and keeps every page that was read
resident until it is closed. An MoE checkpoint has too many tensors for the first, and too many
bytes for the second.
"""

import mmap

import torch
from torch import Tensor

from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._errors import DamagedFileError, explained

DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    # Microscaling's exponents, which other exporters store as U8.
    "F8_E8M0": torch.uint8,
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
}


def mapped_tensor(info: TensorInfo) -> Tensor:
    """Map a tensor whose dtype is in `DTYPES`. Its pages are let go along with it."""
    dtype = DTYPES[info.dtype]
    if not info.bytes:
        return torch.empty(info.shape, dtype=dtype)
    lead = info.start % mmap.ALLOCATIONGRANULARITY
    with explained(f"Can't read {info.file}", DamagedFileError), open(info.file, "rb") as file:
        data = mmap.mmap(
            file.fileno(), lead + info.bytes, access=mmap.ACCESS_COPY, offset=info.start - lead
        )
    return torch.frombuffer(data, dtype=dtype, offset=lead).view(info.shape)
