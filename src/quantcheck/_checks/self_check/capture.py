"""In the workers: try how layers pass the residual stream on, and adjust the model's structure."""

from functools import partial
from typing import Any

import torch

from quantcheck._hooks.residual import RESIDUAL_HOOKS
from quantcheck._hooks.rpc import hook, worker_call
from quantcheck._hooks.worker import Worker


@hook
def try_residual(worker: Worker, size: float) -> None:
    """Give each layer a fixed update and a residual of this size, and capture what it returns."""
    hooked, hidden_size = worker.hooked, worker.structure.hidden_size
    # The layers that take the update and the residual as two tensors.
    paired: set[str] = set()

    def overwrite(site: str, values: list[Any]) -> None:
        parts = hooked.per_token(values, hidden_size)
        if not parts:
            return
        noise = torch.randn(2, *parts[0].shape, generator=torch.Generator().manual_seed(0))
        parts[0].copy_(noise[0])
        if len(parts) == 2 and parts[0].data_ptr() != parts[1].data_ptr():
            parts[1].copy_(noise[1] * size)
            paired.add(site)

    def store(site: str, values: list[Any]) -> None:
        if site in paired:
            hooked.store(site, torch.cat(hooked.per_token(values, hidden_size), 1))

    for site, layer in worker.structure.layers.items():
        hooked.before(RESIDUAL_HOOKS, layer, partial(overwrite, site))
        hooked.after(RESIDUAL_HOOKS, layer, partial(store, site))


@worker_call
def ignore_residual(worker: Worker) -> None:
    """From now on, read only the first of the two tensors that a layer passes on."""
    worker.structure.has_stale_residual = True


@worker_call
def match_site_names(worker: Worker, projections: list[str]) -> None:
    """Name this model's blocks as the engine that recorded these projections did."""
    worker.structure = worker.structure.renamed_to_match(set(projections))
