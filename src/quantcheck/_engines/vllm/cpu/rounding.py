"""Activations, rounded as a GPU's kernel would round them before its product."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4

_NVFP4_GROUP = 16


def fake_quantize(inputs: Tensor, key: Any, scale: Tensor | None = None) -> Tensor:
    """Quantize and dequantize a linear layer's inputs, which are [tokens, in_features].

    `key` is vLLM's QuantKey, or None for 16 bits. `scale` is the stored one, if there is one.
    """
    if key is None:
        return inputs
    if key.scale2 is not None:
        inverse = torch.ones(1) if scale is None else 1 / scale.float().reshape(1)
        return nvfp4.ref_nvfp4_quant_dequant(inputs, inverse, _NVFP4_GROUP)
    is_integer, (across, along) = key.dtype == torch.int8, key.scale.group_shape
    qmax = 127.0 if is_integer else torch.finfo(key.dtype).max
    groups = inputs.float().reshape(1 if across < 0 else len(inputs), -1)
    groups = groups.reshape(-1, along) if along > 0 and inputs.shape[-1] % along == 0 else groups
    if scale is None or not key.scale.static:
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / qmax
    codes = (groups / scale).clamp(-qmax, qmax)
    codes = codes.round() if is_integer else codes.to(key.dtype).float()
    return (codes * scale).reshape(inputs.shape).to(inputs.dtype)
