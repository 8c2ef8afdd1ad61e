"""What feeds each projection, learnt by watching the reference run."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.norms import Affine
from quantcheck._hooks.structure import ModelStructure
from quantcheck._schema import sites

WIRING_HOOKS = "wiring"
_SAMPLE_ROWS = 96


class WiringHooks:
    """Samples the inputs of each projection and MoE block, and matches them to a norm's output."""

    def __init__(self, hooked: HookedPass, structure: ModelStructure) -> None:
        # Projections and MoE blocks in the order that they run, with the norm that each one reads.
        self.norm_of: dict[str, str | None] = {}
        self._samples: dict[str, list[Tensor]] = defaultdict(list)
        self._normed: dict[str, Tensor] = {}
        self._hooked = hooked
        for site, norm in structure.norms.items():
            hooked.after(WIRING_HOOKS, norm, partial(self._note_norm, site))
        for site, projection in structure.projections.items():
            note = partial(self._note_input, site, projection.linear.whole_input)
            hooked.before(WIRING_HOOKS, projection.module, note)
        for site, block in structure.moe_blocks.items():
            hooked.before(
                WIRING_HOOKS, block.module, partial(self._note_input, site, lambda rows: rows)
            )

    def inputs(self, site: str) -> Tensor:
        """Return a sample [N, K] of the inputs to a projection or MoE block."""
        return torch.cat(self._samples[site]).float()

    def norm_before(self, site: str, norms: dict[str, Affine]) -> str | None:
        """Return which of its layer's `norms` a projection or MoE block reads.

        A fused kernel may use a norm's weight without calling it, or round what it gives. Then the
        norm is the one that, undone, leaves every row with the size that normalizing gives.
        """
        if seen := self.norm_of[site]:
            return seen if seen in norms else None
        rows = self.inputs(site)
        misfits = {
            name: float((norm.undo(rows).square().mean(1).sqrt() - 1).abs().quantile(0.9))
            for name, norm in norms.items()
            if len(norm.gain) == rows.shape[1] and name not in self.norm_of.values()
        }
        best = min(misfits, key=misfits.__getitem__, default=None)
        return best if best and misfits[best] < thresholds.NORMALIZED_WITHIN else None

    def _note_norm(self, site: str, values: list[Any]) -> None:
        for rows in self._hooked.per_token(values[:1]):
            self._normed[site] = self._sample(rows)

    def _note_input(self, site: str, whole_input: Any, values: list[Any]) -> None:
        for rows in self._hooked.per_token(
            list(map(self._hooked.adapter.dequantized_input, values[:1]))
        ):
            sample = self._sample(whole_input(rows))
            self._samples[site].append(sample)
            norms = (
                norm
                for norm, output in reversed(self._normed.items())
                if sites.group_of(norm) == sites.group_of(site)
                and output.shape == sample.shape
                and torch.equal(output.float(), sample.float())
            )
            self.norm_of[site] = next(norms, None)

    def _sample(self, rows: Tensor) -> Tensor:
        return self._hooked.sample(rows, _SAMPLE_ROWS).to("cpu", copy=True)
