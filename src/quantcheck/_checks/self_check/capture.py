"""In the workers: try how layers are called and pass their state on, and adjust the structure."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck._hooks.hooked_pass import as_list, wrapping
from quantcheck._hooks.ranks import whole
from quantcheck._hooks.residual import (
    RESIDUAL_HOOKS,
    LayerState,
    after_layers,
    before_layers,
    hidden_parts,
)
from quantcheck._hooks.rpc import hook, worker_call
from quantcheck._hooks.worker import Worker

# What `try_state` captures where the first layer is given more than the embedding: that layer's
# output, and what it left in the rest.
BESIDE_BUFFER, BUFFER = "beside-buffer", "buffer"


@hook
def find_methods(worker: Worker) -> None:
    """Note the first and last method that the model calls on each layer. It may skip `forward`."""
    hooked, structure = worker.hooked, worker.structure
    running: list[str] = []

    def note(site: str, name: str, output: Any) -> None:
        if hidden_parts(hooked, structure, as_list(output)):
            structure.layer_methods[site] = structure.layer_methods.get(site, (name,))[0], name

    def call(site: str, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        running.append(name)
        output = method(*args, **kwargs)
        running.pop()
        if not running:
            hooked.guarded(RESIDUAL_HOOKS, partial(note, site, name))(output)
        return output

    for site, layer in structure.layers.items():
        for name, _ in inspect.getmembers(type(layer), inspect.isfunction):
            if name == "forward" or not hasattr(nn.Module, name):
                hooked.keep(wrapping(layer, name, partial(call, site, name)))


@hook
def try_state(worker: Worker, size: float) -> None:
    """Where a layer is given two tensors, fix the first, and set the other to noise of this size.

    The layer's first output is captured.
    """
    hooked, structure = worker.hooked, worker.structure
    # By layer: the name to capture its output under.
    tried: dict[str, str] = {}
    buffers: list[Tensor] = []

    def overwrite(state: LayerState) -> None:
        generator = torch.Generator().manual_seed(0)
        for index, part in reversed(list(enumerate(state.parts))):
            part.copy_(torch.randn(part.shape, generator=generator) * (size if index else 1))

    def enter(state: LayerState) -> None:
        if len(state.parts) > 1 and not state.is_residual:
            overwrite(state)
            tried["0"], buffers[:] = BESIDE_BUFFER, state.parts[1:]

    def leave(site: str, state: LayerState) -> None:
        if site in tried:
            hooked.store(tried[site], whole(worker.adapter, state.parts[0].flatten(1)))
        if site == "0" and buffers:
            hooked.store(BUFFER, buffers[0].flatten(1))
        if len({part.data_ptr() for part in state.parts}) == 2 and state.is_residual:
            overwrite(state)
            tried[str(int(site) + 1)] = str(int(site) + 1)

    before_layers(hooked, structure, enter)
    after_layers(hooked, structure, leave)


@worker_call
def set_conventions(worker: Worker, has_stale_residual: bool, has_state_buffer: bool) -> None:
    worker.structure.has_stale_residual = has_stale_residual
    worker.structure.has_state_buffer = has_state_buffer


@worker_call
def match_site_names(worker: Worker, projections: list[str]) -> None:
    """Name this model's blocks as the engine that recorded these projections did."""
    worker.structure = worker.structure.renamed_to_match(set(projections))
