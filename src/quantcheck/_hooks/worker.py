"""What a worker call or a hook is given: the model, the last pass, and each check's own state."""

from typing import Any, TypeVar

from torch import Tensor

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.adapter import ModelAdapter
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.structure import find_structure, find_tower

_State = TypeVar("_State")


class Worker:
    """One rank's model. Every rank runs every call, since a module may wait for the others."""

    # The pass that is running, or else the last one.
    hooked: HookedPass

    def __init__(self, adapter: ModelAdapter) -> None:
        self.adapter = adapter
        self.structure, self.tower = find_structure(adapter), find_tower(adapter)
        self._states: dict[type, Any] = {}

    def state(self, kind: type[_State]) -> _State:
        """Return this worker's one instance of a class, in which a check keeps what it needs."""
        if kind not in self._states:
            self._states[kind] = kind()
        state: _State = self._states[kind]
        return state

    def hidden(self) -> Tensor:
        """Return the last hidden states [T, H] of the last pass."""
        if self.hooked.hidden is None:
            raise UnmeasurableError("the last hidden states were not captured")
        return self.hooked.hidden

    def logits(self, rows: list[int]) -> Tensor:
        """Compute the logits [R, V] of some tokens of the last pass, on the device."""
        return self.adapter.logits(self.hidden()[rows].to(self.adapter.device))
