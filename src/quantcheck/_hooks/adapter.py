"""What an engine tells the checks about the model that it has loaded."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn


@dataclass(frozen=True, slots=True)
class Linear:
    """A loaded projection, which may be several fused together and may be split over ranks."""

    in_features: int
    # The last name of each fused part, and its width in this rank's output.
    parts: tuple[str, ...]
    local_widths: tuple[int, ...]
    # From unsharded inputs [T, in_features] to each part's unsharded outputs, on every rank.
    apply: Callable[[Tensor], list[Tensor]]
    # From this rank's shard of the input to the whole input.
    whole_input: Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class StepTokens:
    """The tokens of one engine step. Rows past len(requests), up to `padded`, are padding."""

    requests: Tensor
    positions: Tensor
    padded: int


# Logits [R, V] and the R requests that they belong to, to the logits that get sampled.
LogitsFilter = Callable[[Tensor, list[int]], Tensor]
# It is given a projection's inputs, its weight [outputs, inputs] unless a kernel has packed that,
# and its product without the bias. It returns the weight to use, or None for the module's own.
WeightChange = Callable[[Tensor, Tensor | None, Callable[[Tensor], Tensor]], Tensor | None]


class ModelAdapter(Protocol):
    # One call of this module's forward is one step of the engine.
    forward_module: nn.Module
    # The text model, without any vision or audio tower.
    text_model: nn.Module
    whole_model: nn.Module
    config: Any
    device: torch.device
    dtype: torch.dtype
    # Whether this rank holds the embedding, holds `lm_head`, and reports for its pipeline stage.
    is_first: bool
    is_last: bool
    is_tp_rank0: bool
    # The tensor-parallel size.
    ranks: int

    def linear(self, name: str, module: nn.Module) -> Linear | None:
        """Describe how to call the module, if it is a projection."""

    def substitute(
        self, module: nn.Module, weights: list[Tensor], biases: list[Tensor]
    ) -> AbstractContextManager[Any]:
        """Have a projection use these whole 16-bit weights, one for each part, for a while."""

    def substitute_experts(
        self, block: nn.Module, experts: list[dict[str, Tensor]]
    ) -> AbstractContextManager[Any]:
        """Have routed experts use other weights, each with names such as `weight/up_proj`."""

    def changing_weight(
        self, module: nn.Module, change: WeightChange
    ) -> AbstractContextManager[Any]:
        """Have each call of a projection ask `change` for this rank's weight, for a while."""

    def expert_weights(self, experts: nn.Module) -> list[Tensor]:
        """Return the tensors that the routed experts' kernel reads, in whatever layout."""

    def quantizes_expert_inputs(self, experts: nn.Module) -> bool:
        """Whether the routed experts' kernel quantizes activations, and not the weights alone."""

    def changing_cache(
        self, layer: nn.Module, change: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[Any]:
        """Pass the keys and values that a layer attends to through `change`, for a while."""

    def unquantized_input(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Keep fused kernels from quantizing a projection's input before it arrives."""

    def dequantized_input(self, given: Any) -> Any:
        """Return a projection's input as floats, where a fused kernel has quantized it already."""

    def step_tokens(self, kwargs: Mapping[str, Any]) -> StepTokens:
        """Return the current step's tokens, given `forward_module`'s keyword arguments."""

    def hidden(self, output: Any) -> Tensor:
        """Return the last hidden states [T, H], as `lm_head` reads them, from a step's output."""

    def finishing_layers(self) -> AbstractContextManager[Any]:
        """Have each layer return tensors, where it would leave its experts' sum to the next."""

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum over the tensor-parallel ranks. It may overwrite `values`."""

    def at_logits(
        self, router: nn.Module, action: Callable[[Tensor], None]
    ) -> AbstractContextManager[Any]:
        """Hand a router's logits to `action`, which may change them, before it chooses."""

    def at_choices(
        self, experts: nn.Module, action: Callable[[Tensor], None]
    ) -> AbstractContextManager[Any]:
        """Hand `action` the experts [T, k] that each token is sent to, where the engine says."""

    def at_cache(
        self, layer: nn.Module, action: Callable[[Tensor], None], *, of_keys: bool
    ) -> AbstractContextManager[Any]:
        """Hand `action` the keys, or the values, [T, C] that a layer is about to cache."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """Return the tokens' embeddings [T, H]."""

    def lm_head(self, hidden: Tensor, *, with_bias: bool = True) -> Tensor:
        """Apply `lm_head` alone, without soft cap or scale, to give [T, V]."""

    def after_lm_head(self, raw: Tensor) -> Tensor:
        """Turn `lm_head`'s outputs [T, V] into logits, as the model does."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute logits [T, V] from `lm_head`'s inputs, by the model's own path."""

    def filtering_logits(self, logits_filter: LogitsFilter) -> AbstractContextManager[Any]:
        """Put a filter between the model and the sampler."""

    def outside_step(self, tokens: int) -> AbstractContextManager[Any]:
        """Set up the forward context that a module needs to be called directly."""

    def as_step_input(self, rows: Tensor) -> Tensor:
        """Reshape activations [T, H] as the model's blocks take them."""

    def clear_cache(self) -> None:
        """Zero the KV cache between passes, where what is left in it could reach the next."""

    def native_kernels(self) -> AbstractContextManager[Any]:
        """Run the engine's own kernels for a while, where exact sums were put in their place."""

    def kernels(self) -> tuple[list[str], list[str]]:
        """Return the kernels in use, and those of them that are emulated."""
