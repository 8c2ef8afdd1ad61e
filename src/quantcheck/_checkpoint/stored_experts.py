"""A layer's experts as its files define them."""

import math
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

# By role, each [outputs, inputs].
Weights = dict[str, Tensor]


class Reading(NamedTuple):
    """Nothing in the files says how a stacked tensor is laid out, so it is found by trial."""

    is_transposed: bool = False
    # Gate and up take turns, row by row.
    is_interleaved: bool = False


class StoredExperts:
    def __init__(self, slices: dict[ExpertPart, Any], format: Format) -> None:
        self._format = format
        # expert, or None for all: role: leaf: its slice of the file
        self._slices: dict[int | None, dict[str, dict[str, Any]]] = defaultdict(dict)
        for part, it in slices.items():
            self._slices[part.expert].setdefault(part.role, {})[part.leaf] = it

    def readings(self) -> list[Reading]:
        turns = (False, True) if None in self._slices else (False,)
        return [Reading(one, other) for one in turns for other in turns]

    def inner_width(self, width: int) -> int | None:
        """Of experts that are stored with one value to an element, or in MXFP4's blocks."""
        down = (self._slices.get(None) or self._slices.get(0) or {}).get("down_proj", {})
        if "blocks" in down:
            return 2 * math.prod(down["blocks"].get_shape()[-2:])
        shape = down["weight"].get_shape()[-2:] if "weight" in down else []
        return shape[0] * shape[1] // width if len(shape) == 2 else None

    def weights(self, expert: int, width: int, inner: int, reading: Reading) -> Weights | None:
        """None if they are not understood, or are not of those sizes."""
        shapes = {"down_proj": (width, inner), "gate_up_proj": (2 * inner, width)}
        found = {}
        for role, tensors in self._tensors(expert).items():
            outputs, inputs = shapes.get(role, (inner, width))
            shape = (inputs, outputs) if reading.is_transposed else (outputs, inputs)
            weight = dequantized(tensors, shape, self._format.zero_point_offset)
            if weight is None or self._format.transforms_at_run_time:
                return None
            found[role] = weight.T if reading.is_transposed else weight
        found = _unfused(found, reading)
        return found if {"up_proj", "down_proj"} <= found.keys() else None

    def biases(self, expert: int, reading: Reading) -> dict[str, Tensor]:
        held = self._tensors(expert).items()
        return _unfused({role: it["bias"].float() for role, it in held if "bias" in it}, reading)

    def _tensors(self, expert: int) -> dict[str, dict[str, Tensor]]:
        """By role and leaf. Empty if the files have no such expert."""
        is_stacked = expert not in self._slices
        try:
            return {
                role: {leaf: it[expert] if is_stacked else it[...] for leaf, it in leaves.items()}
                for role, leaves in self._slices.get(None if is_stacked else expert, {}).items()
            }
        except (IndexError, RuntimeError):
            return {}


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's activation."""
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


def _unfused(by_role: dict[str, Tensor], reading: Reading) -> dict[str, Tensor]:
    if (both := by_role.pop("gate_up_proj", None)) is not None:
        halves = (both[::2], both[1::2]) if reading.is_interleaved else both.chunk(2)
        by_role["gate_proj"], by_role["up_proj"] = halves
    return by_role


@contextmanager
def stored_experts(
    checkpoint: Checkpoint, parts: dict[str, ExpertPart], format: Format
) -> Iterator[StoredExperts]:
    with ExitStack() as opened:
        paths = {checkpoint.tensors[name].file for name in parts}
        files = {it: opened.enter_context(safe_open(it, framework="pt")) for it in paths}
        slices = {
            it: files[checkpoint.tensors[name].file].get_slice(name) for name, it in parts.items()
        }
        yield StoredExperts(slices, format)
