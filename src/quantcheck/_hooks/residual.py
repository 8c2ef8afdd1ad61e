"""Read the residual stream from a decoder layer's arguments or results."""

from typing import Any

from torch import Tensor

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.ranks import whole
from quantcheck._hooks.structure import ModelStructure

# The name under which hooks on the residual stream report an error.
RESIDUAL_HOOKS = "residual stream"


def residual_parts(
    hooked: HookedPass, values: list[Any], structure: ModelStructure
) -> list[Tensor]:
    """Return the residual stream as one tensor, or as an update and a residual to be added."""
    parts = hooked.per_token(values, structure.hidden_size)
    if len(parts) not in (1, 2):
        raise UnmeasurableError("its layers don't pass one residual stream along")
    return parts[:1] if structure.has_stale_residual else parts


def read_residual(hooked: HookedPass, values: list[Any], structure: ModelStructure) -> Tensor:
    """Copy the residual stream [T, H], in the engine's dtype. The engine overwrites its own."""
    parts = residual_parts(hooked, values, structure)
    return parts[0].clone() if len(parts) == 1 else whole(hooked.adapter, parts[0]) + parts[1]
