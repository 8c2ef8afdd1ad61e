"""A transformers model, as the hooks see it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from quantcheck._checkpoint.fusion import ROUTERS
from quantcheck._engines import upcasting
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.adapter import Linear, LogitsFilter, StepTokens, WeightChange
from quantcheck._hooks.hooked_pass import wrapping


class TransformersAdapter:
    is_first = is_last = is_tp_rank0 = True
    ranks = 1

    def __init__(self, model: Any) -> None:
        self._model = model
        self.forward_module: nn.Module = model.get_decoder()
        self.text_model = self.forward_module
        self.whole_model: nn.Module = model
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        # The engine says which requests a step carries, and at which positions.
        self.requests: list[int] = []
        self.positions = torch.empty(0, 0, dtype=torch.long)
        self.logits_filter: LogitsFilter | None = None

    def linear(self, name: str, module: Any) -> Linear | None:
        if name in ROUTERS and getattr(module, "weight", torch.empty(0)).ndim == 2:
            experts, inputs = module.weight.shape
            return Linear(inputs, (name,), (experts,), partial(self._logits, module), lambda x: x)
        if isinstance(module, Conv1D):
            inputs, outputs = module.nx, module.nf
        elif isinstance(getattr(module, "in_features", None), int):
            inputs, outputs = module.in_features, module.out_features
        else:
            return None
        return Linear(
            inputs, (name,), (outputs,), lambda rows: [module(rows[None])[0]], lambda x: x
        )

    def substitute(
        self, module: nn.Module, weights: list[Tensor], biases: list[Tensor]
    ) -> AbstractContextManager[Any]:
        weight = torch.cat(weights).to(self.device)
        bias = torch.cat(biases).to(self.device) if biases else None
        return wrapping(module, "forward", lambda _, x: nn.functional.linear(x, weight, bias))

    def substitute_experts(
        self, block: nn.Module, experts: list[dict[str, Tensor]]
    ) -> AbstractContextManager[Any]:
        raise UnmeasurableError("experts can be restored only in vLLM")

    def changing_weight(self, module: Any, change: WeightChange) -> AbstractContextManager[Any]:
        def forward(original: Callable[..., Tensor], inputs: Tensor) -> Tensor:
            def multiply(rows: Tensor) -> Tensor:
                return (original(rows[None]) - original(0 * rows[None, :1]))[0]

            is_plain = type(module) is nn.Linear and not hasattr(module, "quantization_scheme")
            weight = module.weight if is_plain else None
            changed = change(
                inputs, module.weight.T if type(module) is Conv1D else weight, multiply
            )
            if changed is None:
                return original(inputs)
            return nn.functional.linear(inputs, changed, getattr(module, "bias", None))

        return wrapping(module, "forward", forward)

    def expert_weights(self, experts: nn.Module) -> list[Tensor]:
        return [
            weight.data
            for name, weight in experts.named_parameters()
            if weight.ndim > 1 and "bias" not in name and "scale" not in name
        ]

    def quantizes_expert_inputs(self, experts: nn.Module) -> bool:
        return any("input" in name for name, _ in experts.named_parameters())

    def changing_cache(
        self, layer: nn.Module, change: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[Any]:
        def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if func is nn.functional.scaled_dot_product_attention:
                args = args[0], change(args[1]), change(args[2]), *args[3:]
            return func(*args, **kwargs)

        return _intercepting(layer, call)

    def unquantized_input(self, module: nn.Module) -> AbstractContextManager[Any]:
        return nullcontext()

    def dequantized_input(self, given: Any) -> Any:
        return given

    def step_tokens(self, kwargs: Mapping[str, Any]) -> StepTokens:
        owners = torch.tensor(self.requests).repeat_interleave(self.positions.shape[1])
        return StepTokens(owners, self.positions.flatten(), len(owners))

    def hidden(self, output: Any) -> Tensor:
        hidden: Tensor = output[0]
        return hidden.flatten(0, 1)

    def finishing_layers(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def all_reduce(self, values: Tensor) -> Tensor:
        return values

    def at_logits(
        self, router: nn.Module, action: Callable[[Tensor], None]
    ) -> AbstractContextManager[Any]:
        def note(func: Any, _: tuple[Any, ...], result: Any) -> None:
            # A router here is a bare weight, and returns only its choices.
            if func is nn.functional.linear:
                action(result)

        return _watching(router, note)

    def at_choices(
        self, experts: nn.Module, action: Callable[[Tensor], None]
    ) -> AbstractContextManager[Any]:
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Tensor) and not value.is_floating_point():
                    return action(value)
            return None

        return experts.register_forward_pre_hook(hook, with_kwargs=True)

    def at_cache(
        self, layer: nn.Module, action: Callable[[Tensor], None], *, of_keys: bool
    ) -> AbstractContextManager[Any]:
        def note(func: Any, args: tuple[Any, ...], _: Any) -> None:
            if func is nn.functional.scaled_dot_product_attention:
                # [batch, heads, tokens, head size], with any cached tokens first.
                cached = args[1 if of_keys else 2][:, :, -args[0].shape[2] :]
                action(cached.transpose(1, 2).flatten(2).flatten(0, 1))

        return _watching(layer, note)

    def embed(self, token_ids: Tensor) -> Tensor:
        rows: Tensor = self._model.get_input_embeddings()(token_ids)
        return rows

    def lm_head(self, hidden: Tensor, *, with_bias: bool = True) -> Tensor:
        head = self._model.get_output_embeddings()
        bias = getattr(head, "bias", None)
        try:
            head.bias = bias if with_bias else None
            logits: Tensor = head(hidden)
        finally:
            head.bias = bias
        return logits.to(self.device)

    def after_lm_head(self, raw: Tensor) -> Tensor:
        cap = getattr(self.config, "final_logit_softcapping", None)
        scale = getattr(self.config, "logit_scale", None) or 1.0
        divisor = getattr(self.config, "logits_scaling", None) or 1.0
        return (raw if cap is None else torch.tanh(raw / cap) * cap) * (scale / divisor)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.after_lm_head(self.lm_head(hidden))

    def filtering_logits(self, logits_filter: LogitsFilter) -> AbstractContextManager[Any]:
        return patch.object(self, "logits_filter", logits_filter)

    def outside_step(self, tokens: int) -> AbstractContextManager[Any]:
        return nullcontext()

    def as_step_input(self, rows: Tensor) -> Tensor:
        return rows[None]

    def clear_cache(self) -> None:
        """Each request has a cache of its own."""

    def native_kernels(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def kernels(self) -> tuple[list[str], list[str]]:
        names = ["transformers"]
        if self.device.type == "cpu" and upcasting.needs_upcast(self.dtype):
            names.append(upcasting.KERNEL_NAME)
        return names, []

    def _logits(self, router: nn.Module, rows: Tensor) -> list[Tensor]:
        def stop(logits: Tensor) -> None:
            raise _LogitsReachedError(logits)

        # The router's other arguments are for choosing experts, which it does not get to.
        others = list(inspect.signature(type(router).forward).parameters)[2:]
        try:
            with self.at_logits(router, stop):
                # A quantized router may have a kernel of its own, and so return.
                return [router(rows, **dict.fromkeys(others))]
        except _LogitsReachedError as reached:
            return [reached.args[0]]


class _LogitsReachedError(Exception):
    pass


# It is given each torch function that is called, with its arguments and its result.
_OnCall = Callable[[Any, tuple[Any, ...], Any], None]
# It makes the call itself, from the function, its arguments and its keywords.
_Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def _watching(module: nn.Module, on_call: _OnCall) -> AbstractContextManager[Any]:
    """Hook the torch functions that a module's forward calls, for a while."""

    def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        on_call(func, args, result)
        return result

    return _intercepting(module, call)


def _intercepting(module: nn.Module, call: _Call) -> AbstractContextManager[Any]:
    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _FunctionHook(call):
            return original(*args, **kwargs)

    return wrapping(module, "forward", forward)


class _FunctionHook(TorchFunctionMode):
    def __init__(self, call: _Call) -> None:
        self._call = call

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})
