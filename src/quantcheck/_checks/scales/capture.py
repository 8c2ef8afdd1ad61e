"""In the workers: what each static scale would do to the activations that reach it."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantcheck._checks.moe.capture import keep_expert_inputs
from quantcheck._checks.scales.metrics import token_sums
from quantcheck._checks.scales.records import WITHIN_EXPERTS, StaticScale
from quantcheck._hooks.rpc import Tensors, hook, per_rank_call, worker_call
from quantcheck._hooks.worker import Worker
from quantcheck._schema import sites

SCALE_HOOKS = "scales"
_PAST_THE_RANGE = 16


class _State:
    def __init__(self) -> None:
        # By a scale's place in the list that was watched: `token_sums` of each step.
        self.sums: dict[int, list[Tensor]] = defaultdict(list)
        # By an expert's site: inputs [T, H] that were routed to it.
        self.expert_inputs: Tensors = {}


@hook
def watch_scales(worker: Worker, scales: list[StaticScale]) -> None:
    """Measure each scale on its module's activations, whether or not the kernel applies it."""
    hooked, structure, sums = worker.hooked, worker.structure, worker.state(_State).sums
    sums.clear()

    def note(index: int, rows: Tensor) -> None:
        sums[index].append(token_sums(rows[: len(hooked.tokens)], scales[index]))

    def note_input(index: int, values: list[Any]) -> None:
        for rows in hooked.per_token(list(map(worker.adapter.dequantized_input, values[:1]))):
            note(index, rows)

    readers = {site: block.module for site, block in structure.moe_blocks.items()}
    for projection in structure.projections.values():
        readers |= {site.partition("[")[0]: projection.module for site in projection.sites}
    for index, scale in enumerate(scales):
        if (block := scale.site.removesuffix(WITHIN_EXPERTS)) != scale.site and block in readers:
            keep_expert_inputs(worker, SCALE_HOOKS, block, worker.state(_State).expert_inputs)
        elif scale.scaled == "inputs" and scale.site in readers:
            hooked.keep(worker.adapter.unquantized_input(readers[scale.site]))
            hooked.before(SCALE_HOOKS, readers[scale.site], partial(note_input, index))
        elif scale.scaled != "inputs" and (
            layer := structure.layers.get(sites.group_of(scale.site))
        ):
            action = hooked.guarded(SCALE_HOOKS, partial(note, index))
            hooked.keep(worker.adapter.at_cache(layer, action, of_keys=scale.scaled == "keys"))


@per_rank_call
def watched_sums(worker: Worker) -> dict[int, Tensor]:
    """Return this rank's `token_sums` [T, 5] for each scale that the last pass reached."""
    return {index: torch.cat(steps).cpu() for index, steps in worker.state(_State).sums.items()}


@worker_call
def kept_inputs(worker: Worker) -> Tensors:
    """Return one expert's inputs in the last pass, for each block with a scale within it."""
    return worker.state(_State).expert_inputs


@worker_call
def unapplied(worker: Worker, scales: list[StaticScale]) -> list[str]:
    """Return the sites of those input scales that their kernel does not apply."""
    adapter, structure, found = worker.adapter, worker.structure, []
    limits = {scale.site: max(1.0, scale.high) for scale in scales}
    for site, block in structure.moe_blocks.items():
        if site in limits and not adapter.quantizes_expert_inputs(block.experts):
            found.append(site)
    for projection in structure.projections.values():
        if own := limits.keys() & {site.partition("[")[0] for site in projection.sites}:
            # A static scale clips inputs of any size past its range to the same values.
            sizes = _PAST_THE_RANGE * max(map(limits.__getitem__, own)) * torch.tensor([-1, 1, 4])
            signs = 1 - 2 * (torch.arange(projection.linear.in_features) % 2)
            inputs = sizes.outer(signs).to(adapter.device, adapter.dtype)
            negative, large, larger = torch.cat(projection.linear.apply(inputs), -1).float()
            if (larger - large).norm() > (large - negative).norm() / 2:
                found += sorted(own)
    return found
