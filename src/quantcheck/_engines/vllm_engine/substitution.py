"""16-bit weights in place of a loaded module's own, behind vLLM's routing and collectives."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from quantcheck._capture.sweep import wrapping
from quantcheck._engines.vllm_engine.expert_emulation import TorchExperts
from quantcheck._errors import UnmeasurableError


@contextmanager
def projection(
    layer: Any,
    weights: list[Tensor],
    biases: list[Tensor],
    device: torch.device,
    as_rows: Callable[[Any], Tensor],
) -> Iterator[None]:
    weight, own = _this_ranks(layer, weights).to(device), layer.quant_method
    own_bias = _this_ranks(layer, biases).to(device) if biases else None

    def apply(_: Any, rows: Any, bias: Tensor | None = None) -> Tensor:
        # Of the ranks that add their answers up, only one is given a bias.
        return nn.functional.linear(as_rows(rows), weight, None if bias is None else own_bias)

    layer.quant_method = SimpleNamespace(apply=apply)
    try:
        yield
    finally:
        layer.quant_method = own


def experts(
    mixture: nn.Module, tensors: list[dict[str, Tensor]], device: torch.device
) -> AbstractContextManager[Any]:
    layer: Any = next((it for it in mixture.modules() if isinstance(it, RoutedExperts)), None)
    if layer is None or layer.quant_method.is_monolithic:
        raise UnmeasurableError("its experts run in one kernel with their router")

    def product(own: dict[str, Tensor], *roles: str) -> tuple[Tensor, Tensor | None, None]:
        weights, biases = (
            [own[key].to(device) for role in roles if (key := f"{leaf}/{role}") in own]
            for leaf in ("weight", "bias")
        )
        return torch.cat(weights), torch.cat(biases) if biases else None, None

    kernel = TorchExperts()
    kernel.products = [
        [product(it, "gate_proj", "up_proj"), product(it, "down_proj")] for it in tensors
    ]
    return wrapping(
        layer, "forward_modular", lambda _, *it, **by: kernel.apply(layer, *it[:3], **by)
    )


def _this_ranks(layer: Any, parts: list[Tensor]) -> Tensor:
    ranks = getattr(layer, "tp_size", 1)
    if ranks > 1 and isinstance(layer, RowParallelLinear) and parts[0].ndim == 2:
        return parts[0].chunk(ranks, 1)[layer.tp_rank].contiguous()
    if ranks > 1 and isinstance(layer, ColumnParallelLinear):
        # With fewer key heads than ranks, neighbouring ranks hold copies of k and v.
        copies = (1, *[getattr(layer, "num_kv_head_replicas", 1)] * (len(parts) - 1))
        pairs = zip(parts, copies, strict=True)
        parts = [part.chunk(ranks // n)[layer.tp_rank // n] for part, n in pairs]
    return torch.cat(parts)
