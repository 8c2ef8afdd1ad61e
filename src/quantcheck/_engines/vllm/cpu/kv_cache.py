"""An FP8 KV cache for processors where vLLM has none: a 16-bit cache that holds rounded values."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format
from quantcheck._engines.vllm.attention import before_caching

_FORMATS = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def cache_dtype_to_emulate(checkpoint: Checkpoint, settings: dict[str, Any]) -> str | None:
    """The FP8 KV-cache dtype that the flags or the checkpoint ask for, if this CPU lacks it."""
    if not current_platform.is_cpu() or torch.cpu._is_avx512_supported():
        return None
    wanted = settings.get("kv_cache_dtype", "auto")
    if wanted == "auto" and read_format(checkpoint).has_fp8_cache:
        return "fp8"
    return wanted if wanted in _FORMATS else None


def attention_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, Attention)]


def emulate_cache(model: nn.Module, cache_dtype: str) -> None:
    """Round what every attention layer caches, for as long as the model is loaded."""
    before_caching(model, partial(_round_keys_and_values, _FORMATS[cache_dtype]), (Attention,))


def _round_keys_and_values(dtype: torch.dtype, layer: Any, key: Any, value: Any) -> tuple[Any, Any]:
    def rounded(values: Tensor | None, scale: float) -> Tensor | None:
        if values is None:
            return None
        limit = torch.finfo(dtype).max
        stored = (values.float() / scale).clamp(-limit, limit).to(dtype)
        return (stored.float() * scale).to(values.dtype)

    return rounded(key, layer._k_scale_float), rounded(value, layer._v_scale_float)
