"""One tensor of a safetensors file, mapped by its offset.

safetensors parses a file's whole header on each opening, and keeps every page that was read
resident until it is closed. An MoE checkpoint has too many tensors for the first, and too many
bytes for the second.
"""

import mmap
import os

import torch
from torch import Tensor

from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._errors import DamagedFileError, trying_to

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


def mapped_tensor(info: TensorInfo, index: int | None = None) -> Tensor:
    """Map a tensor whose dtype is in `DTYPES`, or a slice of it. Its pages are let go with it."""
    if index is not None:
        info = info._replace(shape=info.shape[1:])
        info = info._replace(start=info.start + index * info.bytes)
    dtype = DTYPES[info.dtype]
    if not info.bytes:
        return torch.empty(info.shape, dtype=dtype)
    lead = info.start % mmap.ALLOCATIONGRANULARITY
    with trying_to("read", info.file), open(info.file, "rb") as file:
        if os.fstat(file.fileno()).st_size < info.start + info.bytes:
            raise DamagedFileError(f"{info.file} was truncated after its header was read.")
        data = mmap.mmap(
            file.fileno(), lead + info.bytes, access=mmap.ACCESS_COPY, offset=info.start - lead
        )
    return torch.frombuffer(data, dtype=dtype, offset=lead).view(info.shape)
