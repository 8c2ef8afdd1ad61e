"""Tensors that quantizing should have left as they were."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.naming import side_part
from quantcheck._lint.blueprint import canonical
from quantcheck._lint.problems import Problem
from quantcheck._lint.streaming import Reader, as_floats
from quantcheck._lint.survey import Survey
from quantcheck._schema import sites

# Rounding between bfloat16 and float16 changes a tensor by under 0.4%.
_UNCHANGED = 0.01
_BLOCK_ELEMENTS = 2**16
# Smoothing and rotation move factors through every other tensor of a layer.
_NEVER_REBASED = (
    "q_norm.weight",
    "k_norm.weight",
    "A_log",
    "dt_bias",
    "conv1d.weight",
    "correction_bias",
)
_ROUTED_NORM = "post_attention_layernorm.weight"
_COPY = "Copy it from the reference, or export again."


class Pairing:
    """QUANT's tensors beside the reference's of the same name."""

    def __init__(self, reference: Checkpoint, ours: Reader, theirs: Reader) -> None:
        self._tensors = {canonical(name): it for name, it in reference.tensors.items()}
        self._ours, self._theirs = ours, theirs

    def change(self, name: str, tensor: TensorInfo) -> float | None:
        """Relative, over the rows that both have. None if they can't be compared."""
        other = self._tensors.get(canonical(name))
        if (
            other is None
            or {tensor.dtype, other.dtype} - WIDE_FLOATS
            or tensor.shape[1:] != other.shape[1:]
        ):
            return None
        difference = size = 0.0
        blocks = (
            self._ours.blocks(tensor, _BLOCK_ELEMENTS),
            self._theirs.blocks(other, _BLOCK_ELEMENTS),
        )
        with np.errstate(over="ignore", invalid="ignore"):
            for ours, theirs in zip(*blocks, strict=False):
                shared = min(len(ours), len(theirs))
                before = as_floats(theirs[:shared], other.dtype)
                error = as_floats(ours[:shared], tensor.dtype) - before
                difference += float(error @ error)
                size += float(before @ before)
        return (
            math.sqrt(difference / max(size, 1e-30)) if math.isfinite(difference + size) else None
        )

    def is_dead_in_reference(self, module: str) -> bool:
        other = self._tensors.get(canonical(f"{module}.weight"))
        if other is None or other.dtype not in WIDE_FLOATS:
            return False
        return not any(as_floats(it, other.dtype).any() for it in self._theirs.blocks(other))


def tensor_drift(survey: Survey, pairing: Pairing, *, is_measured: bool) -> Iterator[Problem]:
    """If the engine `is_measured`, its probes judge the language model better than this can."""
    tensors = survey.checkpoint.tensors

    @cache
    def change(name: str) -> float:
        return (pairing.change(name, tensors[name]) if name in tensors else None) or 0.0

    towers = [unit for unit in survey.units if side_part(unit.name)]
    quantized = {side_part(it.name) for it in towers if any(m.is_quantized for m in it.members)}
    names = [
        name for name in tensors if side_part(name) not in (None, "the draft head", *quantized)
    ]
    if not is_measured:
        names += [it for it in tensors if it.endswith(_NEVER_REBASED) and not side_part(it)]
    embedding, norm, head = (
        f"{survey.naming.module(it)}.weight"
        for it in (sites.EMBEDDING, sites.FINAL_NORM, sites.HEAD)
    )
    # A rotation or rescaling of the stream changes the embedding and the final norm together.
    if change(norm) > _UNCHANGED and change(embedding) > _UNCHANGED:
        # A tower's last projection writes into that stream too.
        names = [
            name
            for name in names
            if not side_part(name) or ".blocks." in name or ".layers." in name
        ]
    elif not is_measured:
        is_smoothed = change(norm) > _UNCHANGED and not _is_unchanged(
            survey, head, embedding, change
        )
        names += [embedding] if is_smoothed else [embedding, norm, head]
        yield from _forgotten_routers(survey, change)
    for name in names:
        if change(name) > _UNCHANGED:
            module, _, leaf = name.rpartition(".")
            message = f"Its unquantized {leaf} differs from the reference's by {change(name):.1%}."
            yield Problem("tensor-drift", message, _COPY, (module,))


def _is_unchanged(
    survey: Survey, head: str, embedding: str, change: Callable[[str], float]
) -> bool:
    """Whether the head is known to be as it was. A quantized one may have been smoothed."""
    if any(unit.kind == "head" and unit.members[0].is_quantized for unit in survey.units):
        return False
    return change(head if head in survey.checkpoint.tensors else embedding) <= _UNCHANGED


def _forgotten_routers(survey: Survey, change: Callable[[str], float]) -> Iterator[Problem]:
    for unit in survey.units:
        if unit.kind == "router" and not unit.members[0].is_quantized:
            norm = f"{unit.name.rsplit('.', 2)[0]}.{_ROUTED_NORM}"
            if change(norm) > _UNCHANGED and change(f"{unit.name}.weight") == 0:
                message = (
                    f"The norm before this router was smoothed by {change(norm):.0%} and the "
                    "router was not changed to match, so tokens go to other experts."
                )
                fix = "Add the router to the smoothing's balance layers, and quantize again."
                yield Problem("tensor-drift", message, fix, (unit.name,))
