"""The keys and values that reach vLLM's attention layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention

from quantcheck._hooks.hooked_pass import wrapping

# It is given an attention layer with its keys and values, and returns those to use. Latent
# attention has the latent and the rotary key. A layer that shares another's cache has None.
CacheChange = Callable[[Any, Any, Any], tuple[Any, Any]]


def before_caching(
    module: nn.Module, change: CacheChange, kinds: tuple[type, ...] = (Attention, MLAAttention)
) -> AbstractContextManager[Any]:
    """Pass the keys and values of each attention layer within a module through `change`.

    The layers are wrapped, and not hooked: the Transformers backend calls `forward` directly.
    """

    def forward(layer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) >= 3:
            args = args[0], *change(layer, *args[1:3]), *args[3:]
        return original(*args, **kwargs)

    wrappers = ExitStack()
    for layer in module.modules():
        if isinstance(layer, kinds):
            wrappers.enter_context(wrapping(layer, "forward", partial(forward, layer)))
    return wrappers
