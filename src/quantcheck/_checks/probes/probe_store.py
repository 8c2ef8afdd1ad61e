"""One group's probes as a recording keeps them.

Band rows are zero outside their bands, so they are kept as one row. Their answers are kept
for one output in `band_stride`. Recordings before format 4 have both whole, after the other rows.
"""

import torch
from torch import Tensor

from quantcheck._checks.probes.metrics import BANDS, band_columns
from quantcheck._hooks.norms import Affine
from quantcheck._hooks.rpc import Tensors
from quantcheck._schema.measurements import ProjectionFacts


def kept_rows(name: str, rows: Tensor) -> Tensors:
    return {f"rows/{name}": rows[: BANDS.start], f"bands/rows/{name}": rows[BANDS].sum(0)}


def kept_answers(kind: str, fact: ProjectionFacts, answers: Tensor) -> Tensors:
    """`kind` is "answer", or "pair" for those behind its producer."""
    name, bands = f"{kind}/{fact.site}", answers[BANDS, :: fact.band_stride]
    return {name: answers[: BANDS.start].cpu(), f"bands/{name}": bands.cpu()}


class StoredProbes:
    """Rows and answers come out whole, in float32, on the device."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        self._tensors, self._device = tensors, device

    def norm(self, site: str) -> Affine:
        return Affine(*self._tensors[f"norm/{site}"])

    def norm_width(self, site: str) -> int | None:
        return len(self.norm(site).gain) if f"norm/{site}" in self._tensors else None

    def level(self, fact: ProjectionFacts) -> Tensor:
        return self._there(f"level/{fact.site}")

    def rows(self, name: str) -> Tensor:
        rows = self._there(f"rows/{name}")
        if f"bands/rows/{name}" not in self._tensors:
            return rows
        bands = band_columns(rows.shape[1])
        own = torch.arange(rows.shape[1], device=self._device) // bands[0][1]
        is_in = own == torch.arange(len(bands), device=self._device)[:, None]
        return torch.cat([rows, self._there(f"bands/rows/{name}").where(is_in, 0)])

    def answers(self, kind: str, fact: ProjectionFacts) -> Tensor:
        """An output that was not kept for the bands answers them as it does a row of zeros."""
        answers = self._there(name := f"{kind}/{fact.site}")
        if f"bands/{name}" not in self._tensors:
            return answers
        kept = self._there(f"bands/{name}")
        whole = torch.cat([answers, answers[:1].expand(len(kept), -1)])
        whole[BANDS, :: fact.band_stride] = kept
        return whole

    def _there(self, name: str) -> Tensor:
        return self._tensors[name].to(self._device).float()
