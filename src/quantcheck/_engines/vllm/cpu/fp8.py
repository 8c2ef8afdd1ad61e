"""Per-tensor FP8 on a CPU, emulated in plain torch.

vLLM's CPU build declares `static_scaled_fp8_quant` with no body, and lacks `silu_and_mul_quant`.
It needs the first to load the weights. It calls the second only for a kernel that asks for inputs
that are quantized already, which the one here does not.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.platforms import PlatformEnum

from quantcheck._engines.vllm.cpu.moved import Fp8Kernel
from quantcheck._engines.vllm.cpu.rounding import fake_quantize

_FP8 = torch.float8_e4m3fn


class TorchFp8Kernel(Fp8Kernel):  # type: ignore[misc]
    """W8A8 FP8 with one scale for the weight or for the input. It dequantizes at load."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        keys = (config.weight_quant_key, config.activation_quant_key)
        if any(key.scale.group_shape.is_per_tensor() for key in keys):
            return True, None
        return False, "only per-tensor scales are emulated"

    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scales = self._get_layer_params(layer)[:2]
        weight = codes.data.t().float() * scales.data.float().reshape(-1, 1)
        layer.register_buffer("dequantized", weight.to(layer.params_dtype).contiguous(), False)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        key = self.config.activation_quant_key
        if not key.scale.static:
            # As with CUTLASS. One scale for a whole batch would tie each request to the others.
            key = kFp8DynamicTokenSym
        inputs = fake_quantize(x.reshape(-1, x.shape[-1]), key, self._get_layer_params(layer)[2])
        return functional.linear(inputs.reshape(x.shape), layer.dequantized, bias)

    def apply_scaled_mm(self, **_: Any) -> Tensor:
        raise NotImplementedError("apply_weights does not come here")


def scaled_fp8_quant(
    weight: Tensor, scale: Tensor | None = None, *, use_per_token_if_dynamic: bool = False
) -> tuple[Tensor, Tensor]:
    """vLLM's function of this name, as its loaders call it. `weight` is [outputs, inputs]."""
    values, qmax = weight.float(), torch.finfo(_FP8).max
    if scale is None:
        peaks = values.abs().amax(-1, keepdim=True)
        peaks = peaks if use_per_token_if_dynamic else peaks.max().reshape(1)
        scale = (peaks / qmax).clamp(min=1 / (qmax * 512))
    return (values / scale).clamp(-qmax, qmax).to(_FP8), scale


def register_fp8_kernel() -> None:
    _custom_ops.scaled_fp8_quant = scaled_fp8_quant
    # First, since the kernel for AMX leaves the inputs in 16 bits and would hide their scales.
    kernels._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU].insert(0, TorchFp8Kernel)
