"""The state that decoder layers pass on: a residual stream, or whatever else the model passes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.adapter import ModelAdapter
from quantcheck._hooks.hooked_pass import HookedPass, as_list, wrapping
from quantcheck._hooks.ranks import own_share, whole
from quantcheck._hooks.structure import ModelStructure

# The name under which hooks on the residual stream report an error.
RESIDUAL_HOOKS = "residual stream"


@dataclass(frozen=True, slots=True)
class LayerState:
    """The engine's own tensors between two layers, which can be read and overwritten."""

    adapter: ModelAdapter
    # Views [T, ...].
    parts: list[Tensor]
    # It is one residual stream: whole, or as an update and a residual that are still to be added.
    # Any other state, such as hyper-connections' streams with their mixing weights, is read as
    # its parts side by side.
    is_residual: bool

    def read(self) -> Tensor:
        """Copy the state [T, W], in the engine's dtype."""
        first, *others = (part.flatten(1) for part in self.parts)
        if not others:
            return first.clone()
        if self.is_residual:
            return whole(self.adapter, first) + others[0]
        return torch.cat(
            [whole(self.adapter, rows).to(first.dtype) for rows in (first, *others)], 1
        )

    def write(self, rows: Tensor) -> None:
        """Overwrite the state with rows [T, W] such as `read` gives."""
        if self.is_residual or len(self.parts) == 1:
            # The update may be one rank's share of a sum, so all of it goes in the residual.
            self.parts[0].zero_()
            self.parts[-1].copy_(rows.view_as(self.parts[-1]))
            return
        for part, wanted in zip(self.parts, rows.split(self._widths, 1), strict=True):
            part.copy_(own_share(self.adapter, part, wanted.reshape(part.shape)))

    @property
    def width(self) -> int:
        return self._widths[0] if self.is_residual else sum(self._widths)

    @property
    def _widths(self) -> list[int]:
        return list(map(_width, self.parts))


def before_layers(
    hooked: HookedPass,
    structure: ModelStructure,
    action: Callable[[LayerState], None],
    name: str = RESIDUAL_HOOKS,
) -> None:
    """Call `action` with the first layer's input. An error goes to `hooked.problems[name]`."""

    def read(values: list[Any]) -> None:
        parts = sorted(hidden_parts(hooked, structure, values), key=_width)
        if structure.has_state_buffer:
            # It is uninitialised, and would otherwise be read with every layer's output.
            for buffer in parts[1:]:
                buffer.zero_()
            parts = parts[:1]
        action(_state(hooked, structure, parts))

    def enter(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hooked.guarded(name, read)([*args, *kwargs.values()])
        return method(*args, **kwargs)

    if "0" in structure.layers:
        hooked.keep(wrapping(structure.layers["0"], structure.methods_of("0")[0], enter))


def after_layers(
    hooked: HookedPass,
    structure: ModelStructure,
    action: Callable[[str, LayerState], None],
    name: str = RESIDUAL_HOOKS,
) -> None:
    """Call `action` with each layer's site and output, after any that was attached earlier."""

    def read(site: str, values: list[Any]) -> None:
        action(site, _state(hooked, structure, _parts(hooked, structure, values)))

    def leave(site: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        hooked.guarded(name, partial(read, site))(as_list(output))
        return output

    for site, layer in structure.layers.items():
        hooked.keep(wrapping(layer, structure.methods_of(site)[1], partial(leave, site)))


def hidden_parts(hooked: HookedPass, structure: ModelStructure, values: list[Any]) -> list[Tensor]:
    """Return the values that hold one hidden state or more for each token."""
    parts = _parts(hooked, structure, values)
    return [part for part in parts if _width(part) % structure.hidden_size == 0]


def _parts(hooked: HookedPass, structure: ModelStructure, values: list[Any]) -> list[Tensor]:
    def is_attention_map(value: Tensor) -> bool:
        return value.ndim > 3 and (value.shape[-1] != structure.hidden_size or value.shape[-2] == 1)

    tensors = (value for value in values if isinstance(value, Tensor) and value.numel())
    floats = (one for one in tensors if one.is_floating_point() and not is_attention_map(one))
    return [rows for rows in map(hooked.by_token, floats) if rows is not None]


def _state(hooked: HookedPass, structure: ModelStructure, parts: list[Tensor]) -> LayerState:
    if not parts:
        raise UnmeasurableError("its layers pass no tensor along that has a row for each token")
    is_residual = len(parts) <= 2 and all(_width(part) == structure.hidden_size for part in parts)
    if is_residual and structure.has_stale_residual:
        parts = parts[:1]
    return LayerState(hooked.adapter, parts, is_residual)


def _width(part: Tensor) -> int:
    return math.prod(part.shape[1:])
