"""The shapes that vLLM's kernels take, once a module is fused and split between ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._schema.problems import EVERYWHERE, Effect, Scope

_MARLIN_GROUPS = (None, 32, 64, 128)
# From 0.24 Marlin pads to its tiles, and `--quantization awq` no longer forces the plain kernel.
_BEFORE_PADDING = Scope(until=(0, 23), gpu_only=True)
_FORCED_AWQ = Scope(until=(0, 23), gpu_only=True, forced="awq")
# From 0.23 there are kernels for what Marlin declines.
_BEFORE_FALLBACKS = Scope(until=(0, 22), gpu_only=True)
_BEFORE_REFINED_BLOCKS = Scope(until=(0, 28))
_SMALLEST_SPLIT_GROUP = 32


@dataclass(frozen=True, slots=True)
class Obstacle:
    """A reason why a kernel can't take a module, and the releases where that holds."""

    reason: str
    scope: Scope = EVERYWHERE
    effect: Effect = "crash"
    # It depends on the GPU or the backend, so it is worth a warning at most.
    is_possible_only: bool = False


def linear_obstacles(
    layout: Layout, method: str, outputs: tuple[int, ...], inputs: int, split: str | None
) -> Iterator[Obstacle]:
    """Why a linear kernel can't take one rank's shard.

    `outputs` has a size for each fused projection. `split` is the side that ranks divide, if any.
    """
    total, group = sum(outputs), layout.group
    if (
        group
        and inputs % group
        and (inputs > group or split == "inputs" or layout.packing == "fp4")
    ):
        # GPTQ has no check of its own, and rounds the number of scales down.
        yield Obstacle(
            f"{inputs:,} inputs are not a multiple of the group size, {group}",
            effect="likely-crash" if layout.packing == "gptq" else "crash",
        )
    elif layout.block:
        rows, columns = layout.block
        if split == "inputs" and inputs % columns:
            yield Obstacle(f"{inputs:,} inputs are not a multiple of the FP8 block's {columns}")
        # On one rank, the last shard may end in a partial block.
        if odd := [
            size for size in (outputs if split == "outputs" else outputs[:-1]) if size % rows
        ]:
            yield Obstacle(
                f"{odd[0]:,} outputs are not a multiple of the FP8 block's {rows}",
                effect="likely-crash" if method == "fp8" else "crash",
            )
    elif layout.packing == "awq" and method == "awq":
        yield from _plain_awq_obstacles(layout, total, inputs)
    elif layout.packing == "int32" and layout.bits == 4 and (total % 64 or inputs % 128):
        # Hopper has another kernel, which needs less of the inputs.
        yield Obstacle(
            f"{total:,} outputs by {inputs:,} inputs don't fit Marlin's tiles of 64 by 128",
            _BEFORE_FALLBACKS,
            "likely-crash",
            is_possible_only=not (total % 64 or inputs % 64),
        )


def _plain_awq_obstacles(layout: Layout, outputs: int, inputs: int) -> Iterator[Obstacle]:
    """The plain AWQ kernel's limit. It runs below 256 tokens only, so the model still loads."""
    step = math.lcm(64, layout.group or 64)
    if outputs % step == 0:
        return
    if not layout.zero_points or layout.group not in _MARLIN_GROUPS:
        scope = Scope(gpu_only=True)
    else:
        scope = _BEFORE_PADDING if outputs % 64 or inputs % 128 else _FORCED_AWQ
    need = "the group size" if step == layout.group else "64 and the group size"
    reason = (
        f"{outputs:,} outputs are not a multiple of {need}, {step}, which the plain AWQ kernel "
        "needs: it loads, and dies on the first short prompt"
    )
    yield Obstacle(reason, scope)


def expert_obstacles(
    layout: Layout, method: str, intermediate_size: int, hidden_size: int, *, is_split: bool
) -> Iterator[Obstacle]:
    """Why an MoE kernel can't take experts whose intermediate size on one rank is this."""
    sizes = f"an expert's {intermediate_size:,} inner channels"
    if layout.block:
        rows, columns = layout.block
        if intermediate_size % rows or (is_split and intermediate_size % columns):
            refines = (
                method == "fp8"
                and math.gcd(rows, columns, intermediate_size, hidden_size) >= _SMALLEST_SPLIT_GROUP
            )
            side = rows if intermediate_size % rows else columns
            reason = f"{sizes} are not a multiple of the FP8 block's {side}"
            yield Obstacle(reason, _BEFORE_REFINED_BLOCKS if refines else EVERYWHERE)
    elif group := layout.group:
        # AWQ and GPTQ halve a group until it fits.
        step = min(group, _SMALLEST_SPLIT_GROUP) if layout.packing in ("awq", "gptq") else group
        if intermediate_size % step or hidden_size % step:
            sizes = sizes if intermediate_size % step else f"{hidden_size:,} inputs"
            yield Obstacle(f"{sizes} are not a multiple of {step}, as its groups need")
        elif layout.packing == "fp4" and group == 16 and 2 * intermediate_size % 128:
            reason = f"{sizes} are not a multiple of 64, which CUTLASS's NVFP4 backends need"
            yield Obstacle(reason, Scope(gpu_only=True), "likely-crash", is_possible_only=True)
