"""16-bit matrix products on processors that have no instructions for them.

There, torch multiplies bf16 and fp16 several times slower than float32. Its kernel already
accumulates in float32 and rounds once, so upcasting the operands first computes the same sum in
another order. An fp16 result still overflows where it would have.
"""

from functools import cache

import torch
from torch import Tensor

# Reports store this among the kernels.
KERNEL_NAME = "16-bit products widened to float32"
# With fewer rows, converting the weight costs more than it saves.
_FEWEST_ROWS = 4
_BLOCK_ELEMENTS = 2**19


@cache
def needs_upcast(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies this dtype faster by way of float32."""
    kind = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if kind is None:
        return False
    # With AVX-512 alone, oneDNN takes bf16 and converts it as it goes, at a third of the speed.
    if kind == "bf16" and torch.cpu._is_avx512_supported():
        return not torch.cpu._is_avx512_bf16_supported()
    query = getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported", None)
    return query is None or not query()


@cache
def upcast_slow_matmuls() -> torch.library.Library | None:
    """Take over `linear` on the CPU for this process, if that helps. The cache keeps it alive."""
    if not (needs_upcast(torch.bfloat16) or needs_upcast(torch.float16)):
        return None

    def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if (
            needs_upcast(inputs.dtype)
            and weight.ndim == 2
            and inputs.shape[:-1].numel() >= _FEWEST_ROWS
        ):
            return upcast_linear(inputs, weight, bias)
        if bias is None:
            return inputs @ weight.t()
        flat = torch.addmm(bias, inputs.reshape(-1, inputs.shape[-1]), weight.t())
        return flat.reshape(*inputs.shape[:-1], -1)

    library = torch.library.Library("aten", "IMPL")
    library.impl("linear", linear, "CPU")
    return library


def upcast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in float32, rounded once to the inputs' dtype. `weight` is [outputs, inputs]."""
    upcast = inputs.float()
    output = inputs.new_empty(*inputs.shape[:-1], len(weight))
    # A block at a time, so that the upcast weight stays in the processor's cache.
    step = max(64, _BLOCK_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), step):
        block = upcast @ weight[start : start + step].float().t()
        output[..., start : start + step] = (
            block if bias is None else block + bias[start : start + step]
        )
    return output
