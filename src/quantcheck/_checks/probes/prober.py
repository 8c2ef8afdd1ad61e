"""One layer's loaded projections and norms, called directly."""

from collections import deque

import torch
from torch import Tensor

from quantcheck._errors import UnmeasurableError, describe
from quantcheck._hooks.adapter import ModelAdapter
from quantcheck._hooks.norms import Affine, measure_norm
from quantcheck._hooks.ranks import differ
from quantcheck._hooks.structure import ModelStructure, Projection
from quantcheck._schema import sites


class Prober:
    """Probes one group of sites: a layer, or the final norm with `lm_head`."""

    def __init__(self, adapter: ModelAdapter, structure: ModelStructure, group: str) -> None:
        self.adapter, self.structure = adapter, structure
        self._group = group
        self._recent: deque[tuple[Projection, Tensor, list[Tensor]]] = deque(maxlen=4)
        self.norms: dict[str, Affine] = {}
        # block: which of its inner channels are in use, where QUANT has idle ones as padding
        self.in_use: dict[str, Tensor] = {}
        # site: why the norm can't be called alone, as a gated one can't
        self.uncallable: dict[str, str] = {}
        for site in filter(self.holds, structure.norms):
            try:
                norm = measure_norm(adapter, structure.norms[site])
            except (TypeError, AttributeError) as error:
                self.uncallable[site] = f"it can't be called alone ({describe(error):.120})"
                continue
            if adapter.ranks > 1 and differ(adapter, norm.stacked().to(adapter.device)):
                self.uncallable[site] = "each rank holds a part of it"
            else:
                self.norms[site] = norm

    def holds(self, site: str) -> bool:
        """Whether a site belongs to this group."""
        if self._group == sites.LM_HEAD:
            return site in (sites.LM_HEAD, sites.FINAL_NORM)
        return sites.group_of(site) == self._group

    def outputs(self, site: str, rows: Tensor) -> Tensor:
        """Return one projection's outputs [T, N] for `rows` [T, K], in float32, on the device."""
        inputs = rows.to(self.adapter.device, self.adapter.dtype)
        if site == sites.LM_HEAD:
            return self.adapter.lm_head(inputs).float()
        projections = self.structure.projections
        # vLLM cuts a fused tensor into parts, where a recording by transformers has it whole.
        cut = projections.get(f"{site}[0]")
        owner = cut or next((fused for fused in projections.values() if site in fused.sites), None)
        used = self.in_use.get(sites.parent_of(site))
        if owner and used is not None and rows.shape[1] < owner.linear.in_features == len(used):
            inputs, given = inputs.new_zeros(len(inputs), len(used)), inputs
            inputs[:, used] = given
        if owner is None or owner.linear.in_features != inputs.shape[1]:
            raise UnmeasurableError(f"QUANT has no projection to match the reference's {site}")
        # Fused parts are probed one after another with the same inputs.
        known = (
            parts for called, seen, parts in self._recent if called is owner and seen.equal(inputs)
        )
        parts = next(known, None)
        if parts is None:
            try:
                parts = owner.linear.apply(inputs.clone())
            except (RuntimeError, AttributeError, AssertionError, TypeError) as error:
                # An engine may keep a convolution as one, or use only its weight.
                why = f"it can't be called alone ({describe(error):.120})"
                raise UnmeasurableError(why) from error
            self._recent.append((owner, inputs, parts))
        outputs = (torch.cat(parts, -1) if cut else parts[owner.sites.index(site)]).float()
        # Channels are idle only for a projection that gives nothing in them.
        if (
            used is not None
            and outputs.shape[1] == len(used)
            and not outputs[:, ~used].nan_to_num(0).any()
        ):
            return outputs[:, used]
        return outputs

    def spread_over_heads(self, rows: Tensor, width: int) -> Tensor | None:
        """Return a producer's outputs as its reader gets them, or None if they don't fit `width`.

        Grouped-query attention repeats each value head.
        """
        if rows.shape[1] == width:
            return rows
        config = self.adapter.config
        heads = getattr(config, "num_attention_heads", 0)
        size = width // heads if heads and width % heads == 0 else 0
        if not size or width % rows.shape[1] or rows.shape[1] % size:
            return None
        by_head = rows.unflatten(1, (-1, size))
        return by_head.repeat_interleave(width // rows.shape[1], dim=1).flatten(1)
