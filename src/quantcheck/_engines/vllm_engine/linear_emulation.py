"""Plain-torch stand-ins for the linear kernels that vLLM lacks on a CPU.

They sit behind vLLM's real loaders and are offered through its own registry, last, so a native
kernel wins wherever one works.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.kernels.linear import (
    EmulationNvFp4LinearKernel,
    MPLinearKernel,
    register_linear_kernel,
)
from vllm.model_executor.layers.quantization.compressed_tensors.transform.module import (
    HadamardTransform,
)
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
from vllm.platforms import PlatformEnum

from quantcheck._checkpoint.packing import unpack_int32

STAND_INS = {"TorchIntegerKernel": "integer weights", "TorchNvFp4Kernel": "NVFP4"}
_NVFP4_GROUP = 16


class TorchIntegerKernel(MPLinearKernel):  # type: ignore[misc]
    """Weight-only int4 and int8, dequantized once at load."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        if c.weight_type.is_floating_point() or c.weight_type.is_signed():
            return False, "only packed integer weights are emulated"
        if 32 % c.weight_type.size_bits or c.act_type.itemsize < 2:
            return False, "only weight-only formats that fill an int32 are emulated"
        return True, None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        def input_major(parameter: Any) -> Tensor:
            return parameter.data.t() if parameter.output_dim == 0 else parameter.data

        packed, scales, zeros = self._get_weight_params(layer)[:3]
        bits = self.config.weight_type.size_bits
        inputs, outputs = self.config.partition_weight_shape
        codes = unpack_int32(input_major(packed), bits, dim=0)[:inputs]
        group_of = torch.arange(inputs) // (
            self.config.group_size if self.config.group_size > 0 else inputs
        )
        # Not the type's own bias, which vLLM gives as 0 for symmetric AWQ.
        centre: Tensor | int = 2 ** (bits - 1)
        if self.config.zero_points:
            centre = unpack_int32(input_major(zeros), bits, dim=1)[group_of, :outputs]
        weight = (codes - centre) * input_major(scales).float()[group_of]
        layer.register_buffer(
            "dequantized", weight.t().to(self.config.act_type).contiguous(), False
        )

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, layer.dequantized, bias)


class TorchNvFp4Kernel(EmulationNvFp4LinearKernel):  # type: ignore[misc]
    """vLLM's own NVFP4 emulation, with the weights dequantized once instead of at every call."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not hasattr(layer, "dequantized"):
            layer.dequantized = nvfp4.dequantize_to_dtype(
                layer.weight.data.view(torch.uint8),
                layer.weight_scale.data,
                layer.weight_global_scale,
                x.dtype,
                _NVFP4_GROUP,
                swizzle=False,
            )
        rows = x.reshape(-1, x.shape[-1])
        rounded = nvfp4.ref_nvfp4_quant_dequant(rows, layer.input_global_scale_inv, _NVFP4_GROUP)
        return functional.linear(rounded.reshape(x.shape), layer.dequantized, bias)


def hadamard_transform(x: Tensor, inplace: bool = True) -> Tensor:
    """Sylvester's, along the last axis, for rotations that run beside a projection."""
    rows, half = x.float(), x.shape[-1] // 2
    while half:
        first, second = rows.unflatten(-1, (-1, 2, half)).unbind(-2)
        rows, half = torch.stack([first + second, first - second], -2).flatten(-3), half // 2
    turned = (rows / x.shape[-1] ** 0.5).to(x.dtype)
    return x.copy_(turned) if inplace else turned


def stands_in_for_hadamard(model: nn.Module) -> bool:
    parts = (it for module in model.modules() for it in getattr(module, "transforms", {}).values())
    is_ours = getattr(_custom_ops, "hadacore_transform", None) is hadamard_transform
    return is_ours and any(it.scheme.type == "hadamard" for it in parts)


def register_missing_kernels() -> None:
    if not hasattr(torch.ops._C, "hadacore_transform"):
        _custom_ops.hadacore_transform = hadamard_transform
    # The CPU's matrix product asks each layer for this, and only linear layers are given one.
    HadamardTransform.cpu_linear = staticmethod(functional.linear)
    if not hasattr(torch.ops._C, "cpu_gemm_wna16"):
        # With AVX2 alone vLLM would still choose this kernel, and die on the first prompt.
        disabled = [*os.environ.get("VLLM_DISABLED_KERNELS", "").split(","), "CPUWNA16LinearKernel"]
        os.environ["VLLM_DISABLED_KERNELS"] = ",".join(filter(None, disabled))
    register_linear_kernel(TorchIntegerKernel, PlatformEnum.CPU, "mp")
    register_linear_kernel(TorchNvFp4Kernel, PlatformEnum.CPU, "nvfp4")
