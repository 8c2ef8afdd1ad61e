"""Dequantization: a projection as its files define it, with no engine's loader or kernels."""

from dataclasses import dataclass

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from safetensors import safe_open
from torch import Tensor

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Format
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.packing import AWQ_ORDER, packing_of, unpack_int32
from quantcheck._checkpoint.schemes import FP4_MAX, FP8_MAX

_USUAL_NAMES = {
    "scale": "weight_scale",
    "activation_scale": "input_scale",
    "_weight_qdata": "weight",
    "_weight_scale": "weight_scale",
    "_weight_zero_point": "weight_zero_point",
}


@dataclass(frozen=True, slots=True)
class StoredProjection:
    """A dequantized linear layer. `weight` is [outputs, inputs], in float32."""

    weight: Tensor
    bias: Tensor | None
    # Where a static activation scale clips the input, and its step if it is an integer format.
    input_limit: float | None = None
    input_step: float | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        """Apply the layer to inputs [tokens, inputs], under any static activation scale."""
        if self.input_step:
            inputs = (inputs / self.input_step).round() * self.input_step
        if self.input_limit is not None:
            inputs = inputs.clamp(-self.input_limit, self.input_limit)
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(inputs, self.weight, bias)


def read_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    with safe_open(checkpoint.tensors[name].file, framework="pt") as file:
        return file.get_tensor(name)


def read_projection(
    module: str, infos: dict[str, TensorInfo], shape: tuple[int, int], format: Format
) -> StoredProjection | None:
    """Read and dequantize a projection of shape (outputs, inputs). None if it is not understood."""
    if format.transforms_at_run_time:
        return None
    tensors = {}
    for leaf, info in infos.items():
        with safe_open(info.file, framework="pt") as file:
            tensors[leaf] = file.get_tensor(f"{module}.{leaf}")
    tensors = under_usual_names(tensors)
    if (weight := dequantized(tensors, shape, format.zero_point_offset)) is None:
        return None
    bias = tensors.get("bias")
    if "input_global_scale" in tensors:
        limit = FP8_MAX * FP4_MAX / tensors["input_global_scale"].float().max()
        return StoredProjection(weight, bias, float(limit.abs()))
    if "input_scale" not in tensors:
        return StoredProjection(weight, bias)
    scale = abs(float(tensors["input_scale"].float().max()))
    if "weight" in tensors and tensors["weight"].dtype == torch.int8:
        symmetric = "input_zero_point" not in tensors
        return StoredProjection(weight, bias, scale * (127 if symmetric else 255), scale)
    return StoredProjection(
        weight, bias, scale * FP8_MAX * (FP4_MAX if "weight_scale_2" in tensors else 1)
    )


def dequantized(
    tensors: dict[str, Tensor], shape: tuple[int, int], zero_point_offset: int = 1
) -> Tensor | None:
    """A projection's float32 weight, from its tensors by last name. None if not understood."""
    try:
        tensors = under_usual_names(tensors)
        is_packed = "qweight" in tensors
        weight = (
            _from_qweight(tensors, shape, zero_point_offset)
            if is_packed
            else _from_scaled_codes(tensors, shape)
        )
    except (KeyError, RuntimeError, IndexError, ZeroDivisionError, ValueError):
        return None
    return weight if tuple(weight.shape) == shape else None


def under_usual_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A projection's tensors as compressed-tensors names them, whoever exported them."""
    if "blocks" in tensors:
        return {"weight": tensors["blocks"].flatten(1), "weight_scale": tensors["scales"]}
    found = {_USUAL_NAMES.get(leaf, leaf): tensor for leaf, tensor in tensors.items()}
    scales = found.get("weight_scale")
    if (
        scales is not None
        and scales.element_size() == 1
        and found.get("weight", scales).dtype == torch.int8
    ):
        # Beside exponents for scales, these bytes are pairs of FP4 codes.
        found["weight"] = found["weight"].view(torch.uint8)
    return found


def scales_of(tensors: dict[str, Tensor]) -> Tensor | None:
    """A projection's scales in float32, with any global scale applied."""
    scales = tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    if scales is None:
        return None
    # MXFP4 stores each scale as a biased exponent.
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales / tensors.get("weight_global_scale", torch.ones(1)).float()
    return scales * tensors.get("weight_scale_2", torch.ones(1)).float()


def block_shape(values: Tensor, shape: tuple[int, int]) -> list[int]:
    """The rows and columns that each of these scales serves. A last block may be partial."""
    has_blocks, found = len(values) != shape[0], []
    for size, count in zip(shape, values.shape, strict=False):
        step = -(-size // count)
        # Seven and a half blocks of 128 could pass for eight of 120. Real ones are a power of two.
        power_of_two = 1 << (step - 1).bit_length()
        is_partial = size % count or (has_blocks and -(-size // power_of_two) == count)
        found.append(power_of_two if is_partial and count > 1 else step)
    return found


def _from_qweight(
    tensors: dict[str, Tensor], shape: tuple[int, int], zero_point_offset: int
) -> Tensor:
    """Dequantize GPTQ, which packs along the inputs, or AWQ, along the outputs in its own order."""
    outputs, inputs = shape
    packed, scales = tensors["qweight"], tensors["scales"].float()
    bits = packed.numel() * 32 // (outputs * inputs)
    zeros = unpack_int32(tensors["qzeros"], bits, dim=1)
    if len(packed) == inputs:
        codes = unpack_int32(packed, bits, dim=1)
        codes, zeros = (
            array.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) for array in (codes, zeros)
        )
    else:
        codes = unpack_int32(packed, bits, dim=0)
        zeros = (zeros + zero_point_offset) % 2**bits
    groups = tensors.get("g_idx", torch.arange(inputs) // (inputs // len(scales))).long()
    return ((codes - zeros[groups]) * scales[groups]).T


def _from_scaled_codes(tensors: dict[str, Tensor], shape: tuple[int, int]) -> Tensor:
    """Dequantize compressed-tensors, FP8 or ModelOpt: scales by tensor, row, group or block."""
    outputs, inputs = shape
    codes = tensors["weight_packed"] if "weight_packed" in tensors else tensors["weight"]
    zeros = tensors.get("weight_zero_point")
    if codes.dtype == torch.int32:
        bits, padded = packing_of(codes, inputs)
        codes = unpack_int32(codes, bits, dim=1, padded=padded)[:, :inputs] - 2 ** (bits - 1)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpack_int32(zeros, bits, dim=0, padded=padded)[:outputs] - 2 ** (bits - 1)
    elif codes.dtype == torch.uint8:
        codes = unpack_fp4_from_uint8(codes, outputs, inputs, dtype=torch.float32)
    if (scales := scales_of(tensors)) is None:
        if not codes.is_floating_point() or codes.element_size() == 1:
            raise KeyError("weight_scale")
        return codes.float()
    # GPTQ's activation order scatters each group over the columns. -1 means that it was not used.
    groups = tensors.get("weight_g_idx")

    def per_weight(values: Tensor) -> Tensor:
        if groups is None or (groups < 0).any():
            return _broadcast(values, shape)
        return values[:, groups.long()]

    values = codes.float() if zeros is None else codes.float() - per_weight(zeros.float())
    return values * per_weight(scales)


def _broadcast(values: Tensor, shape: tuple[int, int]) -> Tensor:
    """Expand scales or zero points to `shape`."""
    values = values.reshape(-1, 1) if values.ndim < 2 else values
    for dim, (size, step) in enumerate(zip(shape, block_shape(values, shape), strict=True)):
        if values.shape[dim] > 1:
            values = values.index_select(dim, torch.arange(size) // step)
    return values
