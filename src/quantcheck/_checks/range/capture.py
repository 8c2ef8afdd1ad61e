"""In the workers: peak magnitudes and non-finite counts, in the order that the modules run."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.residual import LayerState, after_layers, before_layers
from quantcheck._hooks.rpc import hook, per_rank_call
from quantcheck._hooks.structure import ModelStructure, Projection
from quantcheck._hooks.worker import Worker
from quantcheck._schema import sites
from quantcheck._schema.measurements import Range

RANGE_HOOKS = "ranges"
# Where the state between layers can't be read, the modules within them still have their ranges.
_STATE_HOOKS = "ranges between layers"


class RangeHooks:
    """Each site's peak and non-finite count. They stay on the device until `result`: no sync."""

    def __init__(self) -> None:
        self._peaks: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor | int] = {}

    def attach(self, hooked: HookedPass, structure: ModelStructure) -> None:
        def outputs(site: str, values: list[Any]) -> None:
            for rows in hooked.per_token(values[:1]):
                self.add(site, rows)

        def parts(projection: Projection, values: list[Any]) -> None:
            widths = list(projection.linear.local_widths)
            for rows in hooked.per_token(values[:1], sum(widths)):
                split = rows.split(widths, dim=-1)
                for site, part in zip(projection.sites, split, strict=True):
                    self.add(site, part)

        def state(site: str, found: LayerState) -> None:
            self.add(site, found.read())

        for site, projection in structure.projections.items():
            hooked.before(RANGE_HOOKS, projection.module, partial(outputs, site + sites.INPUT))
            hooked.after(RANGE_HOOKS, projection.module, partial(parts, projection))
        for site, module in (structure.norms | structure.sublayers).items():
            hooked.after(RANGE_HOOKS, module, partial(outputs, site))
        if any(map(sites.is_auxiliary, structure.layers)):
            # A tower's blocks run on patches, outside the step whose tokens a state is read by.
            for site, block in structure.layers.items():
                hooked.after(RANGE_HOOKS, block, partial(outputs, site))
        else:
            before_layers(hooked, structure, partial(state, sites.EMBEDDING), _STATE_HOOKS)
            after_layers(hooked, structure, state, _STATE_HOOKS)

    def add(self, site: str, values: Tensor, *, may_be_masked: bool = False) -> None:
        """Count a site's values. With `may_be_masked`, -inf is a mask and no fault."""
        count: Tensor | int = 0
        # Looking at the peak is free on a CPU, and spares several more passes.
        if not (values.is_cpu and math.isfinite(peak := _peak(values))):
            size = (values.masked_fill(values.isneginf(), 0) if may_be_masked else values).abs()
            count = size.numel() - (size < torch.inf).sum()
            peak = size.nan_to_num_(0, 0, 0).amax()
        self._peaks[site] = torch.maximum(self._peaks.get(site, peak), peak)
        self._counts[site] = self._counts.get(site, 0) + count

    def result(self) -> list[Range]:
        return [
            Range(site=site, absmax=float(peak), non_finite=int(self._counts[site]))
            for site, peak in self._peaks.items()
        ]


@hook
def watch_ranges(worker: Worker) -> None:
    """Track the peak and the non-finite count of every module of the language model."""
    worker.state(RangeHooks).attach(worker.hooked, worker.structure)


@per_rank_call
def ranges(worker: Worker) -> list[Range]:
    """Return what this rank has seen in every pass so far."""
    return worker.state(RangeHooks).result()


def _peak(values: Tensor) -> Tensor:
    least, most = torch.aminmax(values)
    return torch.maximum(most, -least)
