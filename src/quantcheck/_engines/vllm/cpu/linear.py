"""Plain-torch emulations of the linear kernels that vLLM lacks on a CPU.

They sit behind vLLM's real loaders and are offered through its own registry, last, so a native
kernel wins wherever one works.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear import (
    EmulationNvFp4LinearKernel,
    MPLinearKernel,
    register_linear_kernel,
)
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.model_executor.layers.quantization.compressed_tensors.transform.module import (
    HadamardTransform,
)
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
from vllm.platforms import PlatformEnum

from quantcheck._checkpoint.packing import unpack_int32
from quantcheck._checkpoint.stored import dequantized
from quantcheck._engines.vllm.cpu.moved import BlockFp8Kernel
from quantcheck._engines.vllm.cpu.rounding import fake_quantize

_NVFP4_GROUP = 16


class TorchIntegerKernel(MPLinearKernel):  # type: ignore[misc]
    """Weight-only integers of 2 to 8 bits, dequantized once at load."""

    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        if c.weight_type.is_floating_point() or c.weight_type.is_signed():
            return False, "only packed integer weights are emulated"
        if c.act_type.itemsize < 2:
            return False, "only weight-only formats are emulated"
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
        zero_point: Tensor | int = 2 ** (bits - 1)
        if self.config.zero_points:
            zero_point = unpack_int32(input_major(zeros), bits, dim=1)[group_of, :outputs]
        weight = (codes - zero_point) * input_major(scales).float()[group_of]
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
        inputs = x.reshape(-1, x.shape[-1])
        if hasattr(layer, "input_global_scale_inv"):
            inputs = nvfp4.ref_nvfp4_quant_dequant(
                inputs, layer.input_global_scale_inv, _NVFP4_GROUP
            )
        return functional.linear(inputs.reshape(x.shape), layer.dequantized, bias)


class _Dequantizing:
    """A kernel that dequantizes at load, for formats whose parameters are laid out as stored."""

    config: Any

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        tensors = {
            name: parameter.data for name, parameter in layer.named_parameters(recurse=False)
        }
        shape = (len(layer.weight), layer.input_size_per_partition)
        if (weight := dequantized(tensors, shape)) is None:
            raise NotImplementedError("Failed to find a kernel for these tensors")
        layer.register_buffer("dequantized", weight.to(layer.params_dtype), False)


class TorchMxFp4Kernel(_Dequantizing, MxFp4LinearKernel):  # type: ignore[misc]
    """Weight-only MXFP4, as on every GPU before Blackwell."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, layer.dequantized, bias)


class TorchBlockFp8Kernel(_Dequantizing, BlockFp8Kernel):  # type: ignore[misc]
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None, **_: Any) -> Tensor:
        inputs = fake_quantize(x.reshape(-1, x.shape[-1]), self.config.activation_quant_key)
        return functional.linear(inputs.reshape(x.shape), layer.dequantized, bias)

    def apply_block_scaled_mm(self, **_: Tensor) -> Tensor:
        raise NotImplementedError("apply_weights does not come here")


def embedding_rows(
    ids: Tensor, packed: Tensor, scales: Tensor, hidden_size: int, bits: int
) -> Tensor:
    """The dequantized rows of a packed embedding, in place of vLLM's Triton kernel."""
    codes = unpack_int32(packed[ids], bits, dim=1)[:, :hidden_size] - 2 ** (bits - 1)
    groups = codes.unflatten(1, (scales.shape[1], -1)) * scales[ids].float()[..., None]
    return groups.flatten(1).to(scales.dtype)


def hadamard_transform(x: Tensor, inplace: bool = True) -> Tensor:
    """Sylvester's Hadamard transform along the last axis, for online rotations."""
    inputs, half = x.float(), x.shape[-1] // 2
    while half:
        first, second = inputs.unflatten(-1, (-1, 2, half)).unbind(-2)
        inputs, half = torch.stack([first + second, first - second], -2).flatten(-3), half // 2
    rotated = (inputs / x.shape[-1] ** 0.5).to(x.dtype)
    return x.copy_(rotated) if inplace else rotated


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
    register_linear_kernel(TorchMxFp4Kernel, PlatformEnum.CPU, "mxfp4")
    # The registry has no way in for these three.
    kernels._POSSIBLE_FP8_BLOCK_KERNELS.setdefault(PlatformEnum.CPU, []).append(TorchBlockFp8Kernel)
    kernels.MarlinNvFp4LinearKernel = TorchNvFp4Kernel
    compressed_tensors_embedding._dequant_gather_triton = embedding_rows
