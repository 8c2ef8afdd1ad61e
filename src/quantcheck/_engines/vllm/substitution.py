"""16-bit weights in place of a loaded module's own, behind vLLM's routing and collectives."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from quantcheck._engines.vllm.moe import find_moe_runner
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.adapter import WeightChange
from quantcheck._hooks.hooked_pass import wrapping


def unquantized_input(layer: nn.Module) -> AbstractContextManager[Any]:
    """Keep the kernel before a linear layer from quantizing that layer's input for it."""
    return patch.object(layer, "requires_unquantized_input", True, create=True)


@contextmanager
def substitute_linear(
    layer: Any, weights: list[Tensor], biases: list[Tensor], device: torch.device
) -> Iterator[None]:
    """Run a linear layer on these weights and biases: one whole tensor for each fused part."""
    weight = _shard_for_this_rank(layer, weights).to(device)
    own_bias = _shard_for_this_rank(layer, biases).to(device) if biases else None

    def apply(_: Any, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        # Of the ranks that all-reduce their outputs, only one is given a bias.
        return nn.functional.linear(inputs, weight, None if bias is None else own_bias)

    with (
        unquantized_input(layer),
        patch.object(layer, "quant_method", SimpleNamespace(apply=apply)),
    ):
        yield


@contextmanager
def changing_weight(layer: Any, change: WeightChange) -> Iterator[None]:
    """Run a linear layer on the weight that `change` makes of this rank's own."""
    method, weight = layer.quant_method, getattr(layer, "weight", None)
    # A CPU's kernel may have packed even a 16-bit weight, and left an empty one in its place.
    is_plain = isinstance(method, UnquantizedLinearMethod) and getattr(weight, "ndim", 0) == 2

    def apply(own: Callable[..., Tensor], owner: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        # Layers may share one method.
        changed = (
            change(x, weight if is_plain else None, partial(own, layer)) if owner is layer else None
        )
        if changed is None:
            return own(owner, x, bias)
        return nn.functional.linear(x, changed, None if bias is None else bias.to(changed))

    with unquantized_input(layer), wrapping(method, "apply", apply):
        yield


def substitute_experts(
    block: nn.Module, tensors: list[dict[str, Tensor]], config: VllmConfig
) -> AbstractContextManager[Any]:
    """Run an MoE block on these experts in vLLM's own 16-bit kernel, as a repaired copy would."""
    if (runner := find_moe_runner(block)) is None:
        raise UnmeasurableError("the layer that holds its experts could not be found")
    own = runner.routed_experts
    if own.use_ep:
        raise UnmeasurableError("experts can't be restored under expert parallelism")
    with set_current_vllm_config(config):
        return patch.object(runner, "routed_experts", _unquantized(own, tensors))


def _unquantized(layer: Any, tensors: list[dict[str, Tensor]]) -> RoutedExperts:
    # RoutedExperts keeps each of its arguments under the same name.
    settings = {name: getattr(layer, name) for name in inspect.signature(RoutedExperts).parameters}
    settings |= {"quant_config": None, "moe_config": copy.copy(layer.moe_config)}
    with torch.device(layer.moe_config.device):
        unquantized = RoutedExperts(**settings)
    for name, parameter in unquantized.named_parameters():
        if name.startswith(("w13_", "w2_")):
            parameter.zero_()
    up = "w3" if layer.activation.is_gated else "w1"
    places = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", up), "down_proj": ("w2", "w2")}
    for expert, held in enumerate(tensors):
        for key, tensor in held.items():
            leaf, role = key.split("/")
            name, shard = f"{places[role][0]}_{leaf}", places[role][1]
            unquantized.weight_loader(getattr(unquantized, name), tensor, name, shard, expert)
    unquantized.quant_method.process_weights_after_loading(unquantized)
    return unquantized


def _shard_for_this_rank(layer: Any, parts: list[Tensor]) -> Tensor:
    ranks = getattr(layer, "tp_size", 1)
    if ranks > 1 and isinstance(layer, RowParallelLinear) and parts[0].ndim == 2:
        return parts[0].chunk(ranks, 1)[layer.tp_rank].contiguous()
    if ranks > 1 and isinstance(layer, ColumnParallelLinear):
        # With fewer key heads than ranks, neighbouring ranks hold copies of k and v.
        copies = (1, *[getattr(layer, "num_kv_head_replicas", 1)] * (len(parts) - 1))
        pairs = zip(parts, copies, strict=True)
        parts = [part.chunk(ranks // n)[layer.tp_rank // n] for part, n in pairs]
    return torch.cat(parts)
