"""Exact int8 products on processors that have no VNNI.

There, oneDNN adds pairs of products in 16 bits, and large codes saturate. That would show as the
checkpoint's loss. So each weight is cut into two halves, which can't, and both get the same input.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops

_CREATE, _MULTIPLY = ops.create_onednn_scaled_mm, ops.onednn_scaled_mm


@cache
def saturates() -> bool:
    codes, ones = torch.full((64, 64), 127, dtype=torch.int8), torch.ones(64, 1).float()
    out = torch.empty(64, 64, dtype=torch.bfloat16)
    _MULTIPLY(
        _CREATE(codes.t(), ones, out.dtype, True, False, 1), codes, out, ones, None, None, None
    )
    return not torch.allclose(out.float(), torch.tensor(64.0 * 127**2).float(), rtol=0.01)


def _create(weight: Tensor, *rest: Any) -> Any:
    """`weight` is [K, N], stored by column."""
    if saturates():
        half = weight.t() >> 1
        weight = torch.cat([half, weight.t() - half], 1).t()
    return _CREATE(weight, *rest)


def _multiply(handler: Any, rows: Tensor, *rest: Any) -> Any:
    return _MULTIPLY(handler, rows if handler.k == rows.shape[1] else rows.repeat(1, 2), *rest)


def register_exact_sums() -> None:
    ops.create_onednn_scaled_mm, ops.onednn_scaled_mm = _create, _multiply
