"""A layer's routed experts, dequantized from the files."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor

from quantcheck._checkpoint.experts import ExpertPart
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Format
from quantcheck._checkpoint.stored import dequantized

# By projection, such as up_proj. Each is [outputs, inputs].
Weights = dict[str, Tensor]


class StackedLayout(NamedTuple):
    """One way to lay out stacked experts. The files don't say which, so each is tried."""

    is_transposed: bool = False
    # The rows of gate_proj and up_proj alternate.
    is_interleaved: bool = False


class StoredExperts:
    def __init__(self, slices: dict[ExpertPart, Any], format: Format) -> None:
        self._format = format
        # Lazy slices of the files: by expert (None if stacked), then projection, then last name.
        self._slices: dict[int | None, dict[str, dict[str, Any]]] = defaultdict(dict)
        for part, tensor_slice in slices.items():
            self._slices[part.expert].setdefault(part.role, {})[part.leaf] = tensor_slice

    def candidate_layouts(self) -> list[StackedLayout]:
        """The layouts that these experts could have."""
        choices = (False, True) if None in self._slices else (False,)
        return [
            StackedLayout(transposed, interleaved)
            for transposed in choices
            for interleaved in choices
        ]

    def weights(
        self, expert: int, hidden_size: int, intermediate_size: int, reading: StackedLayout
    ) -> Weights | None:
        """One expert's dequantized weights. None if not understood, or not of those sizes."""
        shapes = {
            "down_proj": (hidden_size, intermediate_size),
            "gate_up_proj": (2 * intermediate_size, hidden_size),
        }
        found = {}
        for role, tensors in self._tensors(expert).items():
            outputs, inputs = shapes.get(role, (intermediate_size, hidden_size))
            shape = (inputs, outputs) if reading.is_transposed else (outputs, inputs)
            weight = dequantized(tensors, shape, self._format.zero_point_offset)
            if weight is None or self._format.transforms_at_run_time:
                return None
            found[role] = weight.T if reading.is_transposed else weight
        found = _unfused(found, reading)
        return found if {"up_proj", "down_proj"} <= found.keys() else None

    def _tensors(self, expert: int) -> dict[str, dict[str, Tensor]]:
        """One expert's tensors by projection and last name. Empty if there is no such expert."""
        is_stacked = expert not in self._slices
        try:
            return {
                role: {
                    leaf: tensor_slice[expert] if is_stacked else tensor_slice[...]
                    for leaf, tensor_slice in leaves.items()
                }
                for role, leaves in self._slices.get(None if is_stacked else expert, {}).items()
            }
        except (IndexError, RuntimeError):
            return {}


def _unfused(by_role: dict[str, Tensor], reading: StackedLayout) -> dict[str, Tensor]:
    """Split gate_up_proj into gate_proj and up_proj."""
    if (both := by_role.pop("gate_up_proj", None)) is not None:
        halves = (both[::2], both[1::2]) if reading.is_interleaved else both.chunk(2)
        by_role["gate_proj"], by_role["up_proj"] = halves
    return by_role


@contextmanager
def stored_experts(
    checkpoint: Checkpoint, parts: dict[str, ExpertPart], format: Format
) -> Iterator[StoredExperts]:
    """Open the files that hold one layer's experts. `parts` is by tensor name."""
    with ExitStack() as opened:
        paths = {checkpoint.tensors[name].file for name in parts}
        files = {path: opened.enter_context(safe_open(path, framework="pt")) for path in paths}
        slices = {
            part: files[checkpoint.tensors[name].file].get_slice(name)
            for name, part in parts.items()
        }
        yield StoredExperts(slices, format)
