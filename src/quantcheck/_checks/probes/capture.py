"""In the workers: probe the loaded projections of one group of sites at a time.

A group is a decoder layer, a block of the vision tower, or the final norm with `lm_head`. A
pipeline stage that does not hold the group replies with None.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck._checks.probes.comparison import ProbeComparison
from quantcheck._checks.probes.probe_recording import record_probes
from quantcheck._checks.probes.prober import Prober
from quantcheck._checks.probes.records import NormChange, Probe
from quantcheck._checks.probes.wiring import WiringHooks
from quantcheck._hooks.rpc import Tensors, hook, worker_call
from quantcheck._hooks.worker import Worker
from quantcheck._metrics.alignment import ResidualMap
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts


class ProbeState:
    # On the reference: the last trace of what feeds each projection.
    wiring: WiringHooks
    # On QUANT: the rotation [H, H] of its residual stream against the reference's.
    rotation: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Probed:
    """The results for one group of QUANT's sites."""

    norms: list[NormChange]
    probes: list[Probe]
    # By site: why a norm or projection that is there could not be probed.
    unprobed: dict[str, str]


@hook
def trace_wiring(worker: Worker) -> None:
    """Sample each projection's inputs, and note which norm it reads."""
    worker.state(ProbeState).wiring = WiringHooks(worker.hooked, worker.structure)


@worker_call
def hold_rotation(worker: Worker, rotation: Tensor | None) -> None:
    worker.state(ProbeState).rotation = rotation


@worker_call
def embed(worker: Worker, token_ids: list[int]) -> Tensor | None:
    adapter = worker.adapter
    if not adapter.is_first:
        return None
    return adapter.embed(torch.tensor(token_ids, device=adapter.device)).cpu()


@worker_call
def record_group(worker: Worker, group: str) -> tuple[list[ProjectionFacts], Tensors] | None:
    """Probe the reference, on inputs like those of the last `trace_wiring`."""
    if not _holds(worker, group):
        return None
    prober = _prober(worker, group)
    hidden = worker.hidden() if group == sites.LM_HEAD else None
    return record_probes(prober, worker.state(ProbeState).wiring, hidden)


@worker_call
def probe(
    worker: Worker, group: str, facts: list[ProjectionFacts], recorded: Tensors, scale: float
) -> Probed | None:
    """Probe QUANT on the recorded inputs, and score its outputs against the recorded ones."""
    if not _holds(worker, group):
        return None
    comparison = comparison_of(worker, group, recorded, scale)
    probes = comparison.probes(facts)
    return Probed(comparison.norm_changes(), probes, comparison.unprobed())


@worker_call
def inputs_and_outputs(
    worker: Worker, group: str, facts: list[ProjectionFacts], recorded: Tensors, scale: float
) -> list[tuple[Tensor, Tensor]] | None:
    """Return each projection's probe inputs and expected outputs, in QUANT's basis."""
    if not _holds(worker, group):
        return None
    pairs = map(comparison_of(worker, group, recorded, scale).inputs_and_outputs, facts)
    return [(inputs.cpu(), outputs.cpu()) for inputs, outputs in pairs]


@worker_call
def residual_writes(
    worker: Worker, group: str, facts: list[ProjectionFacts], recorded: Tensors
) -> list[tuple[Tensor, Tensor]] | None:
    """Return both models' outputs of each projection that writes to the residual stream."""
    if not _holds(worker, group):
        return None
    return comparison_of(worker, group, recorded, 1.0).residual_writes(facts)


def comparison_of(worker: Worker, group: str, recorded: Tensors, scale: float) -> ProbeComparison:
    # In a vision tower, only what follows the blocks writes to the residual stream.
    rotation = worker.state(ProbeState).rotation
    basis = ResidualMap() if sites.block_of(group) else ResidualMap(rotation, scale)
    return ProbeComparison(_prober(worker, group), recorded, basis)


def _prober(worker: Worker, group: str) -> Prober:
    structure = worker.tower if sites.is_auxiliary(group) else worker.structure
    return Prober(worker.adapter, structure, group)


def _holds(worker: Worker, group: str) -> bool:
    if sites.is_auxiliary(group):
        return worker.adapter.is_first
    return worker.adapter.is_last if group == sites.LM_HEAD else group in worker.structure.layers
