"""One group's probes as a recording keeps them.

Band rows are zero outside their bands, so they are kept as one row. Their outputs are kept
for one output in `band_stride`. Recordings before format 4 have both whole, after the other rows.
"""

import torch
from torch import Tensor

from quantcheck._checks.probes.metrics import BANDS, band_columns
from quantcheck._hooks.norms import Affine
from quantcheck._hooks.rpc import Tensors
from quantcheck._schema.measurements import ProjectionFacts


def stored_inputs(name: str, rows: Tensor) -> Tensors:
    """Return the tensors to store for a probe's inputs [P, K]."""
    return {f"rows/{name}": rows[: BANDS.start], f"bands/rows/{name}": rows[BANDS].sum(0)}


def stored_outputs(kind: str, fact: ProjectionFacts, outputs: Tensor) -> Tensors:
    """Return the tensors to store for a probe's outputs [P, N].

    `kind` is "answer" for the projection alone, or "pair" for it behind its producer.
    """
    name, bands = f"{kind}/{fact.site}", outputs[BANDS, :: fact.band_stride]
    return {name: outputs[: BANDS.start].cpu(), f"bands/{name}": bands.cpu()}


class StoredProbes:
    """Reads a group's stored probes. Inputs and outputs come whole, in float32, on the device."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        self._tensors, self._device = tensors, device

    def norm(self, site: str) -> Affine:
        return Affine(*self._tensors[f"norm/{site}"])

    def norm_width(self, site: str) -> int | None:
        return len(self.norm(site).gain) if f"norm/{site}" in self._tensors else None

    def level(self, fact: ProjectionFacts) -> Tensor:
        """Return the factor that brings a producer's outputs to the size of real inputs."""
        return self._on_device(f"level/{fact.site}")

    def inputs(self, name: str) -> Tensor:
        rows = self._on_device(f"rows/{name}")
        if f"bands/rows/{name}" not in self._tensors:
            return rows
        bands = band_columns(rows.shape[1])
        own = torch.arange(rows.shape[1], device=self._device) // bands[0][1]
        is_in = own == torch.arange(len(bands), device=self._device)[:, None]
        return torch.cat([rows, self._on_device(f"bands/rows/{name}").where(is_in, 0)])

    def outputs(self, kind: str, fact: ProjectionFacts) -> Tensor:
        """Return outputs [P, N]. Those not stored for the band rows are as for the row of zeros."""
        outputs = self._on_device(name := f"{kind}/{fact.site}")
        if f"bands/{name}" not in self._tensors:
            return outputs
        kept = self._on_device(f"bands/{name}")
        whole = torch.cat([outputs, outputs[:1].expand(len(kept), -1)])
        whole[BANDS, :: fact.band_stride] = kept
        return whole

    def _on_device(self, name: str) -> Tensor:
        return self._tensors[name].to(self._device).float()
