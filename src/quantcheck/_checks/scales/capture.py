"""In the workers: what each static scale would do to the activations that reach it."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantcheck._checks.scales.metrics import token_sums
from quantcheck._checks.scales.records import StaticScale
from quantcheck._hooks.rpc import hook, per_rank_call
from quantcheck._hooks.worker import Worker
from quantcheck._schema import sites

SCALE_HOOKS = "scales"


class _State:
    def __init__(self) -> None:
        # By a scale's place in the list that was watched: `token_sums` of each step.
        self.sums: dict[int, list[Tensor]] = defaultdict(list)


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
        if scale.scaled == "inputs" and scale.site in readers:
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
