"""A plain-torch MoE kernel, for quantized experts without AMX and for expert parallelism.

vLLM's own method still makes the parameters, and its own loader fills them. Only the repacking for
a kernel, and the kernel, are replaced.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.utils import replace_parameter

from quantcheck._checkpoint.stored import dequantized
from quantcheck._engines.vllm.cpu.rounding import fake_quantize
from quantcheck._hooks.hooked_pass import wrapping

_PACKAGE = "vllm.model_executor.layers.quantization."
# The quant methods whose parameters are laid out as the files are.
_METHODS = ("compressed_tensors.", "auto_gptq", "auto_awq", "moe_wna16", "fp8", "modelopt", "mxfp4")
# In these modules, only the FP8 methods' parameters are.
_FP8_ONLY = (_PACKAGE + "quark.quark_moe", _PACKAGE + "online.fp8")
_FP8_SELECTOR = "select_fp8_moe_backend"
_SELECTORS = [
    f"select_{scheme}_moe_backend" for scheme in ("int8", "fp8", "wna16", "nvfp4", "mxfp4")
]


def _gated(activation: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return activation(gate) * up


_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda hidden: hidden.relu().square(),
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: partial(_gated, function) for name, function in _PLAIN.items()},
    **{f"{name}_no_mul": function for name, function in _PLAIN.items()},
    # Gate and up are interleaved.
    "swigluoai": lambda hidden: _clamped_swiglu(hidden[..., ::2], hidden[..., 1::2]),
}


class TorchExperts:
    """The emulated kernel, which takes the place of a quant method's `experts_cls`."""

    def __init__(self, activation_key: Any = None) -> None:
        self.activation_key = activation_key
        # For each expert, w13 and then w2: weight, bias, and the input's scale.
        self.linears: list[list[tuple[Tensor, Tensor | None, Tensor | None]]] = []

    @staticmethod
    def is_monolithic() -> bool:
        return False

    def load(self, layer: Any) -> None:
        method, config = layer.quant_method, layer.moe_config
        if layer.activation.value not in _ACTIVATIONS:
            raise NotImplementedError(f"No CPU MoE backend supports {layer.activation.value}")
        shape = (config.intermediate_size_per_partition, config.hidden_dim)
        shards = 2 if layer.activation.is_gated else 1
        for expert in range(layer.local_num_experts):
            w13 = _dequantized_linear(layer, method, "w13_", expert, shards, shape)
            w2 = _dequantized_linear(layer, method, "w2_", expert, 1, shape[::-1])
            self.linears.append([w13, w2])

    def load_quantized(self, layer: Any, *tensors: Tensor, **named: Tensor | None) -> None:
        """Load from the arguments of an online FP8 method's `_setup_kernel`."""
        given = dict(zip(("w13", "w2", "w13_scale", "w2_scale"), tensors, strict=False)) | named
        for prefix in ("w13", "w2"):
            replace_parameter(layer, f"{prefix}_weight", given[prefix])
            replace_parameter(layer, f"{prefix}_weight_scale", given[f"{prefix}_scale"])
        self.load(layer)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        activation = _ACTIVATIONS[layer.activation.value]
        chosen = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen[chosen >= 0].unique().tolist():
            tokens, slots = (chosen == expert).nonzero(as_tuple=True)
            hidden, routing_weights = x[tokens], topk_weights[tokens, slots, None].float()
            if layer.apply_router_weight_on_input:
                hidden = (hidden * routing_weights).to(x.dtype)
                routing_weights = torch.ones_like(routing_weights)
            w13, w2 = self.linears[expert]
            hidden = activation(self._linear(hidden, *w13))
            total.index_add_(0, tokens, self._linear(hidden, *w2) * routing_weights)
        return total.to(x.dtype)

    def _linear(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None
    ) -> Tensor:
        return functional.linear(fake_quantize(hidden, self.activation_key, scale), weight, bias)


def register_missing_experts() -> None:
    RoutedExperts._get_quant_method = partialmethod(
        _quant_method_with_emulation, RoutedExperts._get_quant_method
    )


def _quant_method_with_emulation(
    layer: Any, choose: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """vLLM's quant method for a layer, with TorchExperts if this CPU has no kernel for it."""
    method = None
    with suppress(NotImplementedError):
        method = choose(layer, *args, **kwargs)
    if method is None or getattr(method, "experts_cls", True) is None:
        with ExitStack() as patches:
            for path, module in list(sys.modules.items()):
                for name in _selectors_in(path):
                    if name in vars(module):
                        patches.enter_context(wrapping(module, name, _no_backend))
            method = choose(layer, *args, **kwargs)
    kernel = getattr(method, "experts_cls", None)
    if not isinstance(kernel, TorchExperts):
        if not _cannot_run(method, kernel, layer):
            return method
        kernel = method.experts_cls = TorchExperts()
    if method.uses_meta_device:
        # An online method quantizes the weights itself, and hands them to this.
        method._setup_kernel = kernel.load_quantized
    else:
        method.process_weights_after_loading = kernel.load
    method.apply = kernel.apply
    method.get_fused_moe_quant_config = lambda _: None
    return method


def _cannot_run(method: Any, kernel: Any, layer: Any) -> bool:
    if isinstance(method, UnquantizedFusedMoEMethod):
        # The CPU's kernel ignores where experts are placed, and reads out of bounds.
        return bool(layer.moe_config.use_ep)
    # Some methods name a GPU's kernel without asking.
    is_emulated = kernel is not None and _is_known(type(method).__module__)
    return is_emulated and not kernel._supports_current_device()


def _is_known(module: str) -> bool:
    return module.startswith(tuple(_PACKAGE + method for method in _METHODS))


def _selectors_in(module: str) -> list[str]:
    """The functions by which a module of vLLM's chooses a kernel that is emulated here."""
    if module in _FP8_ONLY:
        return [_FP8_SELECTOR]
    return _SELECTORS if _is_known(module) else []


def _no_backend(_: Any, *__: Any, **asked: Any) -> tuple[Any, TorchExperts]:
    # Of the integer kernels, only Marlin takes a scale for each whole row.
    by_row = getattr(asked.get("quant_config"), "strategy", None) == "channel"
    return WNA16MoEBackend.MARLIN if by_row else None, TorchExperts(asked.get("activation_key"))


def _dequantized_linear(
    layer: Any, method: Any, prefix: str, expert: int, shards: int, shape: tuple[int, int]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """One expert's w13 or w2: weight, bias and input scale. `shape` is that of one shard."""
    named = {
        name.removeprefix(prefix): parameter
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith(prefix) and parameter.numel() and not name.endswith("_shape")
    }
    bias = named.pop("bias")[expert] if "bias" in named else None
    # The kernels take one input scale for all of a layer's experts.
    scale = named.pop("input_scale").max() if "input_scale" in named else None
    if "input_global_scale" in named:
        scale = 1 / named.pop("input_global_scale").min()
    parts: list[dict[str, Tensor]] = [{} for _ in range(shards)]
    for leaf, parameter in named.items():
        own = parameter.data[expert]
        if leaf in ("weight_global_scale", "weight_scale_2") or own.numel() == 1:
            # One scale serves gate and up. Of two global scales, the kernels take gate's.
            own = own.reshape(-1)[:1].repeat(shards)
        across = int(own.ndim == 2 and getattr(parameter, "is_transposed", False))
        for part, piece in zip(parts, torch.atleast_1d(own).chunk(shards, across), strict=True):
            part[leaf] = piece
    weights = [dequantized(_in_checkpoint_layout(part, method), shape, 0) for part in parts]
    if any(weight is None for weight in weights):
        raise NotImplementedError(f"No CPU MoE backend supports {type(method).__name__}")
    whole = torch.cat([weight for weight in weights if weight is not None])
    return whole.to(layer.moe_config.in_dtype), bias, scale


def _in_checkpoint_layout(tensors: dict[str, Tensor], method: Any) -> dict[str, Tensor]:
    codes = tensors.get("qweight")
    if codes is None:
        return tensors
    if codes.dtype == torch.uint8:
        # vLLM's fallback for GPTQ and AWQ has packed them as compressed-tensors does.
        found = {
            "weight_packed": codes.contiguous().view(torch.int32),
            "weight_scale": tensors["scales"],
        }
        if "qzeros" in tensors:
            found["weight_zero_point"] = tensors["qzeros"].T.contiguous().view(torch.int32).T
        return found
    if getattr(method.quant_config, "is_sym", False):
        # vLLM ignores the zero points that a symmetric GPTQ stores.
        zero_points = 0x88888888 if method.quant_config.weight_bits == 4 else 0x80808080
        return tensors | {"qzeros": torch.full_like(tensors["qzeros"], zero_points - 2**32)}
    return tensors


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's activation."""
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
