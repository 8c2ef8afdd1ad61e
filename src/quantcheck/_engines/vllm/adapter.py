"""A vLLM worker, as the hooks see it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear

from quantcheck._engines import upcasting
from quantcheck._engines.vllm import emulated_kernels, substitution
from quantcheck._engines.vllm.attention import before_caching
from quantcheck._engines.vllm.cpu.kv_cache import attention_layers
from quantcheck._engines.vllm.head import Head
from quantcheck._engines.vllm.moe import find_moe_runner
from quantcheck._hooks.adapter import Linear, LogitsFilter, StepTokens, WeightChange
from quantcheck._hooks.hooked_pass import wrapping


class VllmAdapter:
    def __init__(self, runner: Any, emulated_cache: str | None) -> None:
        self._runner, self._emulated_cache = runner, emulated_cache
        self._model: Any = runner.get_model()
        self._group = get_tp_group()
        self.forward_module: nn.Module = self._model
        self.whole_model = self.forward_module
        self.text_model: nn.Module = getattr(
            self._model, "get_language_model", lambda: self._model
        )()
        self.config = runner.model_config.hf_text_config
        self.device: torch.device = runner.device
        self.dtype: torch.dtype = runner.model_config.dtype
        self.is_first: bool = get_pp_group().is_first_rank
        self.is_last: bool = get_pp_group().is_last_rank
        self.is_tp_rank0: bool = self._group.rank_in_group == 0
        self.ranks: int = self._group.world_size
        self._head = Head(self._model, self.config.hidden_size, self.dtype, self.device)
        self._fused: dict[str, list[str]] = {}
        for module in self._model.modules():
            self._fused |= getattr(module, "packed_modules_mapping", None) or {}
        # The V1 runner keeps the current batch. V2 builds one each step and hands it on.
        self._batch: Any = None
        self._batch_hook = ExitStack()
        if hasattr(runner, "prepare_inputs"):
            self._batch_hook.enter_context(wrapping(runner, "prepare_inputs", self._note_batch))

    def linear(self, name: str, module: nn.Module) -> Linear | None:
        if not isinstance(module, LinearBase):
            return None
        layer: Any = module
        widths = tuple(getattr(layer, "output_partition_sizes", [layer.output_size]))
        parts = tuple(self._fused.get(name, [name]))
        # A tensor may hold several of vLLM's shards, a letter for each: `in_proj_qkv`, `in_proj_z`.
        counts = [len(part.rpartition("_")[2]) for part in parts]
        if len(parts) in (1, len(widths)) or sum(counts) != len(widths):
            counts = [1] * len(widths)
        if len(parts) != len(counts):
            # Fused in the checkpoint too.
            parts = tuple(f"{name}[{i}]" for i in range(len(widths))) if widths[1:] else (name,)
        spans = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]

        def apply(rows: Tensor) -> list[Tensor]:
            shards = self._apply(layer, widths, rows)
            return [torch.cat(shards[span], dim=-1) for span in spans]

        local_widths = tuple(sum(widths[span]) for span in spans)
        return Linear(
            layer.input_size, parts, local_widths, apply, partial(self._whole_input, layer)
        )

    def substitute(
        self, module: nn.Module, weights: list[Tensor], biases: list[Tensor]
    ) -> AbstractContextManager[Any]:
        return substitution.substitute_linear(module, weights, biases, self.device)

    def substitute_experts(
        self, mixture: nn.Module, experts: list[dict[str, Tensor]]
    ) -> AbstractContextManager[Any]:
        return substitution.substitute_experts(mixture, experts, self._runner.vllm_config)

    def changing_weight(
        self, module: nn.Module, change: WeightChange
    ) -> AbstractContextManager[Any]:
        return substitution.changing_weight(module, change)

    def expert_weights(self, experts: nn.Module) -> list[Tensor]:
        if (runner := find_moe_runner(experts)) is None:
            return []
        layer = runner.routed_experts
        # An emulated kernel has dequantized copies.
        if linears := getattr(getattr(layer.quant_method, "experts_cls", None), "linears", None):
            return [weight for expert in linears for weight, _, _ in expert]
        weights = [getattr(layer, name, None) for name in ("w13_weight", "w2_weight")]
        return [weight.data for weight in weights if isinstance(weight, Tensor)]

    def quantizes_expert_inputs(self, experts: nn.Module) -> bool:
        if (runner := find_moe_runner(experts)) is None:
            return False
        method = runner.routed_experts.quant_method
        # The first is an emulated kernel's.
        key = getattr(getattr(method, "experts_cls", None), "activation_key", None)
        return bool(key or getattr(method.moe_quant_config, "quant_dtype", None))

    def changing_cache(
        self, layer: nn.Module, change: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[Any]:
        def changed(_: Any, *cached: Any) -> tuple[Any, Any]:
            keys, values = (change(one) if isinstance(one, Tensor) else one for one in cached)
            return keys, values

        return before_caching(layer, changed)

    def unquantized_input(self, module: nn.Module) -> AbstractContextManager[Any]:
        return substitution.unquantized_input(module)

    def dequantized_input(self, given: Any) -> Any:
        codes, scale = getattr(given, "data", None), getattr(given, "scale", None)
        if scale is None or codes is None or tuple(codes.shape) != tuple(given.orig_shape):
            return given
        is_by_row = scale.numel() in (1, len(codes))
        return (codes.float() * scale.reshape(-1, 1)).to(self.dtype) if is_by_row else given

    def step_tokens(self, kwargs: Mapping[str, Any]) -> StepTokens:
        requests = self._requests()
        if self._batch is not None:
            starts = self._batch.query_start_loc_np
        else:
            starts = self._runner.query_start_loc.np
        counts = torch.tensor(starts[: len(requests) + 1].tolist()).diff()
        positions = kwargs["positions"]
        if positions.ndim == 2:
            # M-RoPE's are positions in an image. The runner also has each token's own.
            positions = (self._batch or self._runner).positions[: positions.shape[1]]
        owners = torch.tensor(requests).repeat_interleave(counts)
        return StepTokens(owners, positions[: len(owners)].to("cpu", torch.long), len(positions))

    def hidden(self, output: Any) -> Tensor:
        return self._head.inputs(output[0] if isinstance(output, tuple) else output)

    def finishing_layers(self) -> AbstractContextManager[Any]:
        return patch.object(
            FusedMoEConfig, "should_defer_moe_finalize", lambda *_: False, create=True
        )

    def all_reduce(self, values: Tensor) -> Tensor:
        return self._group.all_reduce(values.contiguous())

    def at_logits(
        self, router: nn.Module, action: Callable[[Tensor], None]
    ) -> AbstractContextManager[Any]:
        def hook(_: nn.Module, __: Any, output: Any) -> None:
            action(output[0] if isinstance(output, tuple) else output)

        projections = (module for module in router.modules() if isinstance(module, LinearBase))
        return next(projections, router).register_forward_hook(hook)

    def at_choices(
        self, experts: nn.Module, action: Callable[[Tensor], None]
    ) -> AbstractContextManager[Any]:
        if (runner := find_moe_runner(experts)) is None:
            return nullcontext()

        def select(select_experts: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            weights, chosen = select_experts(*args, **kwargs)
            action(chosen)
            return weights, chosen

        def route_too(forward: Callable[..., Any], **given: Any) -> Any:
            """Run the router too: a monolithic kernel routes inside itself, by the same rule."""
            runner.router.select_experts(
                given["x"], given["router_logits"], input_ids=given.get("input_ids")
            )
            return forward(**given)

        hooks = ExitStack()
        hooks.enter_context(wrapping(runner.router, "select_experts", select))
        hooks.enter_context(wrapping(runner.routed_experts, "forward_monolithic", route_too))
        return hooks

    def at_cache(
        self, layer: nn.Module, action: Callable[[Tensor], None], *, of_keys: bool
    ) -> AbstractContextManager[Any]:
        def note(attention: nn.Module, keys: Any, values: Any) -> tuple[Any, Any]:
            cached = [one.flatten(1) for one in (keys, values) if isinstance(one, Tensor)]
            if len(cached) == 2 and not isinstance(attention, MLAAttention):
                action(cached[not of_keys])
            elif len(cached) == 2 and of_keys:
                # Latent attention caches the latent and the rotary key, both under k_scale.
                action(torch.cat(cached, 1))
            return keys, values

        # This wraps the rounding of an emulated FP8 cache, and so comes before it.
        return before_caching(layer, note)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.text_model.embed_input_ids(token_ids)  # type: ignore[operator]

    def lm_head(self, hidden: Tensor, *, with_bias: bool = True) -> Tensor:
        return self._head.lm_head(hidden, with_bias=with_bias)

    def after_lm_head(self, raw: Tensor) -> Tensor:
        return self._head.after_lm_head(raw)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(hidden)

    def filtering_logits(self, logits_filter: LogitsFilter) -> AbstractContextManager[Any]:
        def filtered(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            logits = compute(*args, **kwargs)
            return None if logits is None else logits_filter(logits, self._requests())

        return wrapping(self._model, "compute_logits", filtered)

    def outside_step(self, tokens: int) -> AbstractContextManager[Any]:
        config = self._runner.vllm_config
        return set_forward_context(None, config, num_tokens=tokens, skip_compiled=True)

    def as_step_input(self, rows: Tensor) -> Tensor:
        return rows[None] if "transformers" in type(self._model).__module__ else rows

    def clear_cache(self) -> None:
        # A CPU's kernel gives a block's unused slots a weight of 0, which keeps a NaN there.
        if self.device.type == "cpu":
            for layer in attention_layers(self._model):
                layer.kv_cache.zero_()

    def native_kernels(self) -> AbstractContextManager[Any]:
        # Only a CPU can import it.
        from quantcheck._engines.vllm.cpu.int8_sums import native_kernel

        return native_kernel()

    def kernels(self) -> tuple[list[str], list[str]]:
        methods = (getattr(module, "quant_method", None) for module in self._model.modules())
        schemes = (getattr(module, "scheme", None) for module in self._model.modules())
        owners = [owner for owner in (*methods, *schemes) if owner is not None]
        # An online rotation wraps the method that it goes with.
        owners += [wrapped for owner in owners if (wrapped := getattr(owner, "quant_method", None))]
        inner = {type(value).__name__ for owner in owners for value in vars(owner).values()}
        outer = {type(owner).__name__ for owner in owners}
        names = {name for name in inner if name.endswith("Kernel")} | {
            name for name in outer if "Method" in name
        }
        on_cpu = self.device.type == "cpu"
        emulated = emulated_kernels.in_use(self._model, inner | outer) if on_cpu else []
        if self._emulated_cache:
            emulated.append(f"the {self._emulated_cache} KV cache")
        if on_cpu and upcasting.needs_upcast(self.dtype):
            names.add(upcasting.KERNEL_NAME)
        return sorted(names), emulated

    def _note_batch(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._batch = prepare(*args, **kwargs)
        return self._batch

    def _requests(self) -> list[int]:
        batch = self._runner.input_batch if self._batch is None else self._batch
        return [int(name.partition("x")[0]) for name in batch.req_ids[: batch.num_reqs]]

    def _apply(self, layer: Any, widths: tuple[int, ...], rows: Tensor) -> list[Tensor]:
        ranks = getattr(layer, "tp_size", 1)
        splits_input = ranks > 1 and isinstance(layer, RowParallelLinear)
        if splits_input and layer.input_is_parallel:
            rows = rows.chunk(ranks, dim=-1)[layer.tp_rank].contiguous()
        with self.outside_step(len(rows)):
            output = layer(rows)
        output = output[0] if isinstance(output, tuple) else output
        if splits_input and not layer.reduce_results:
            output = self._group.all_reduce(output)
        if ranks == 1 or not isinstance(layer, ColumnParallelLinear):
            return list(output.split(list(widths), dim=-1))
        if not layer.gather_output:
            output = self._group.all_gather(output.contiguous(), dim=-1)
        by_rank = output.unflatten(-1, (ranks, -1)).split(list(widths), dim=-1)
        # With fewer key heads than ranks, neighbouring ranks hold copies of k and v.
        copies = getattr(layer, "num_kv_head_replicas", 1)
        return [
            part[:, :: copies if i in (1, 2) else 1].flatten(1) for i, part in enumerate(by_rank)
        ]

    def _whole_input(self, layer: Any, rows: Tensor) -> Tensor:
        if rows.shape[-1] == layer.input_size:
            return rows
        return self._group.all_gather(rows.contiguous(), dim=-1)
