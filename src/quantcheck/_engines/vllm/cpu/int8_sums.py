"""int8 products on processors that have no VNNI.

There, oneDNN adds pairs of products in 16 bits, and large codes saturate. That would show as the
checkpoint's loss. So the same codes are multiplied in float32, except while `native_kernel`
measures what a server on this processor would lose.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from quantcheck._engines.upcasting import upcast_linear
from quantcheck._engines.vllm.cpu.moved import cpu_ops as ops

_CREATE, _MULTIPLY = ops.create_onednn_scaled_mm, ops.onednn_scaled_mm
_is_native = False


@cache
def saturates() -> bool:
    """Whether oneDNN's int8 product saturates on this CPU."""
    codes, ones = torch.full((64, 64), 127, dtype=torch.int8), torch.ones(64, 1).float()
    out = torch.empty(64, 64, dtype=torch.bfloat16)
    _MULTIPLY(
        _CREATE(codes.t(), ones, out.dtype, True, False, 1), codes, out, ones, None, None, None
    )
    return not torch.allclose(out.float(), torch.tensor(64.0 * 127**2).float(), rtol=0.01)


@dataclass(frozen=True, slots=True)
class _Weight:
    """An int8 weight, in place of oneDNN's handler."""

    codes: Tensor
    scales: Tensor
    n: int
    # What oneDNN's handler is made from.
    arguments: tuple[Any, ...]


def _create(weight: Tensor, scales: Tensor, *rest: Any) -> Any:
    """The handler for a weight, which is [K, N] and stored by column."""
    if not saturates():
        return _CREATE(weight, scales, *rest)
    return _Weight(
        weight.data.t(),
        scales.data.float().flatten(),
        weight.shape[1],
        (weight.data, scales.data, *rest),
    )


def _multiply(
    weight: Any,
    codes: Tensor,
    out: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    adjustment: Tensor | None,
    bias: Tensor | None,
) -> Any:
    if _is_native and isinstance(weight, _Weight):
        # Made for each call, so that the model is never held twice.
        weight = _CREATE(*weight.arguments)
    if not isinstance(weight, _Weight):
        return _MULTIPLY(weight, codes, out, scales, zero_points, adjustment, bias)
    inputs = codes.float() if zero_points is None else codes.float() - zero_points.reshape(-1, 1)
    sums = upcast_linear(inputs, weight.codes, None).mul_(weight.scales).mul_(scales.reshape(-1, 1))
    return out.copy_(sums if bias is None else sums.add_(bias))


def register_exact_sums() -> None:
    ops.create_onednn_scaled_mm, ops.onednn_scaled_mm = _create, _multiply


def native_kernel() -> AbstractContextManager[Any]:
    """Run vLLM's own int8 kernel within this context."""
    return patch(f"{__name__}._is_native", True)
