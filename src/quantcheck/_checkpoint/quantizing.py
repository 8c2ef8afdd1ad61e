"""Round-to-nearest (RTN) quantization into a layout: the reverse of `stored.dequantized`."""

import torch
from torch import Tensor

from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.packing import AWQ_ORDER, pack_int32
from quantcheck._checkpoint.schemes import FP8_MAX


def can_quantize(layout: Layout, shape: tuple[int, ...]) -> bool:
    """Whether `quantized` can write this layout, for a weight of this shape.

    The other layouts need calibration, or have scales that are shared with other tensors.
    """
    if layout.packing in ("plain", "fp4") or layout.singles or layout.block or layout.is_signed:
        return False
    if (layout.packing == "fp8" and layout.group) or layout.per_tensor or layout.bits not in (4, 8):
        return False
    return shape[1] % (layout.group or 8) == 0 and shape[0] % 8 == 0


def quantized(
    weight: Tensor, layout: Layout, dtype: torch.dtype, zero_point_offset: int = 1
) -> dict[str, Tensor]:
    """Quantize a weight, [outputs, inputs], into the layout's tensors by their last names.

    `dtype` is that of the scales.
    """
    groups = weight.float().unflatten(1, (-1, layout.group or weight.shape[1]))
    bits, middle = layout.bits, 2 ** (layout.bits - 1)
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    span = high - low if layout.zero_points else 2 * torch.maximum(high, -low)
    steps = 2 * FP8_MAX if layout.packing == "fp8" else 2**bits - 1
    scales = (span / steps).clamp(min=torch.finfo(torch.float16).tiny / 64).to(dtype)
    values = groups / scales.float()[..., None]
    if layout.packing == "fp8":
        codes = values.clamp(-FP8_MAX, FP8_MAX).flatten(1).to(torch.float8_e4m3fn)
        return {layout.codes: codes, layout.scale: scales}
    zeros = torch.full_like(low, middle)
    if layout.zero_points:
        # GPTQ's packing can't store a zero point of 0.
        zeros = (-low / scales.float()).round().clamp(layout.packing == "gptq", 2**bits - 1)
    codes = (values.round() + zeros[..., None]).clamp(0, 2**bits - 1).flatten(1).int()
    zeros = zeros.int()
    if layout.packing == "int8":
        found = {layout.codes: (codes - middle).char(), layout.zeros: (zeros - middle).char()}
    elif layout.packing == "int32":
        found = {layout.codes: pack_int32(codes, bits, 1), layout.zeros: pack_int32(zeros, bits, 0)}
        found["weight_shape"] = torch.tensor(weight.shape)
    elif layout.packing == "gptq":
        packed = pack_int32(codes.T, bits, 0), pack_int32(zeros.T - zero_point_offset, bits, 1)
        return {layout.codes: packed[0], layout.zeros: packed[1], layout.scale: scales.T}
    else:
        order = torch.tensor(AWQ_ORDER).argsort()
        interleaved = (
            array.T.unflatten(1, (-1, 8))[..., order].flatten(1) for array in (codes, zeros)
        )
        codes, zeros = (pack_int32(array, bits, 1) for array in interleaved)
        return {layout.codes: codes, layout.zeros: zeros, layout.scale: scales.T}
    if not layout.zero_points:
        del found[layout.zeros]
    return found | {layout.scale: scales}
