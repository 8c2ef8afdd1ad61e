"""A model that is larger than memory. Its layers stay on disk, and are read one at a time."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import align_module_device, has_offloaded_params
from greenlet import getcurrent, greenlet
from torch import nn

from quantcheck._engines.interface import Completion, Launch, Request
from quantcheck._engines.transformers.adapter import TransformersAdapter
from quantcheck._engines.transformers.engine import TransformersEngine
from quantcheck._errors import QuantcheckError
from quantcheck._hooks.structure import find_structure
from quantcheck._schema import sites


class DiskOffloadEngine(TransformersEngine):
    """The transformers engine with disk offload.

    Each request runs the model's own forward, and waits before each layer for the others.
    So a layer is read once for all of them, with no padding, and nothing here needs to know what
    a model does between its layers.
    """

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._layers = find_structure(self._adapter).layers

    def run(self, requests: list[Request], on_step: Callable[[float], None]) -> list[Completion]:
        completions, scheduler = [Completion() for _ in requests], getcurrent()
        order = list(self._layers.values())

        def complete(index: int) -> None:
            for _ in self._complete([index], requests, completions):
                pass

        def wait(layer: nn.Module, _: Any) -> None:
            scheduler.switch(layer)

        with ExitStack() as hooks, torch.inference_mode():
            for layer in order:
                hooks.enter_context(layer.register_forward_pre_hook(wait, prepend=True))
            runners = [greenlet(partial(complete, index)) for index in range(len(requests))]
            # The layer that each runner waits for. One that has finished leaves.
            waiting = {runner: runner.switch() for runner in runners}
            while waiting := {
                runner: layer for runner, layer in waiting.items() if not runner.dead
            }:
                layer = min(waiting.values(), key=order.index)
                with _resident(layer):
                    for number, runner in enumerate(waiting, start=1):
                        if waiting[runner] is layer:
                            waiting[runner] = runner.switch()
                        on_step((order.index(layer) + number / len(waiting)) / len(order))
        return completions

    def call(self, call: Callable[..., Any], arguments: dict[str, Any]) -> list[Any]:
        site = arguments.get("group") or arguments.get("site")
        number = sites.layer_of(site) if site else None
        with _resident(self._layers.get(str(number), nn.Identity())):
            return super().call(call, arguments)

    def _placement(self, loader: Any, config: Any, launch: Launch) -> dict[str, Any]:
        with init_empty_weights():
            empty = loader.from_config(config, trust_remote_code=launch.flags.trusts_code)
        layers = set(find_structure(TransformersAdapter(empty)).layers.values())
        if not layers:
            raise QuantcheckError(
                f"{launch.checkpoint.source} does not fit in memory, and can't be offloaded to "
                "disk because its layers could not be found. Record it on a larger machine."
            )
        device = 0 if torch.cuda.is_available() else "cpu"
        return {
            "device_map": dict(_device_map(empty, "", layers, device)),
            # Tensors that transformers rearranges, as it does experts, are written out again. The
            # parent removes this process's temporary folder.
            "offload_folder": tempfile.mkdtemp(),
        }


def _device_map(
    module: nn.Module, prefix: str, layers: set[nn.Module], device: int | str
) -> Iterator[tuple[str, int | str]]:
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, device
    for name, child in module.named_children():
        if child in layers or layers.isdisjoint(child.modules()):
            yield prefix + name, "disk" if child in layers else device
        else:
            yield from _device_map(child, f"{prefix}{name}.", layers, device)


@contextmanager
def _resident(layer: nn.Module) -> Iterator[None]:
    """Hold a layer's weights in memory. Left to itself, accelerate reads them at every call."""
    with ExitStack() as loaded:
        for module in filter(has_offloaded_params, layer.modules()):
            loaded.enter_context(align_module_device(module))
            hook: Any = module._hf_hook
            hook.offload = False
            loaded.callback(setattr, hook, "offload", True)
        yield
