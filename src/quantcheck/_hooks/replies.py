"""What a worker's Instrument answers with."""

from dataclasses import dataclass

from torch import Tensor

from quantcheck._checks.probes.records import NormChange, Probe

Tensors = dict[str, Tensor]
# The soft cap and the scale that follow the head.
Finish = tuple[float | None, float]


@dataclass(frozen=True, slots=True)
class Stage:
    """What one pipeline stage holds."""

    layers: list[str]
    mixtures: list[str]
    experts: int
    width: int
    kernels: list[str]
    emulated: list[str]
    # The groups of its vision tower's sites.
    tower: list[str]


@dataclass(frozen=True, slots=True)
class Probed:
    norms: list[NormChange]
    probes: list[Probe]
    # site: why a norm or projection that is there could not be probed
    unprobed: dict[str, str]
