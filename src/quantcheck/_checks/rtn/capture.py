"""In the workers: round a part of the reference while a pass runs, and leave it as it was."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck._checkpoint.fusion import ROUTERS
from quantcheck._checks.moe.capture import keep_expert_inputs
from quantcheck._checks.rtn import metrics
from quantcheck._checks.rtn.formats import EXPERTS, INT8, W4A16, part_of
from quantcheck._hooks.rpc import Tensors, hook, worker_call
from quantcheck._hooks.structure import MoEBlock, Projection
from quantcheck._hooks.worker import Worker
from quantcheck._schema.measurements import RoundingErrors

RTN_HOOKS = "rounding"
_ONE_HOT_ROWS, _BLOCK_ELEMENTS = 2048, 2**20


@dataclass(slots=True)
class _State:
    errors: dict[str, RoundingErrors] = field(default_factory=dict)
    # By an expert's site: inputs [T, H] that were routed to it.
    expert_inputs: Tensors = field(default_factory=dict)
    has_rounded_cache: bool = False


@worker_call
def perturbable_parts(worker: Worker) -> list[str]:
    """Return the parts of this stage whose weights can be perturbed."""
    parts = {part_of(site) for site in _projections(worker)}
    blocks = worker.structure.moe_blocks.values()
    weights = [worker.adapter.expert_weights(block.experts) for block in blocks]
    if weights and all(own and all(map(metrics.is_perturbable, own)) for own in weights):
        parts.add(EXPERTS)
    return sorted(parts)


@hook
def perturb_weights(worker: Worker, parts: list[str], measures_errors: bool = False) -> None:
    """Perturb these parts' weights, each for the length of its own call.

    With `measures_errors`, each format is also tried on each projection's first step.
    """
    errors = worker.state(_State).errors

    def perturbed(projection: Projection, weight: Tensor, inputs: Tensor) -> Tensor:
        if measures_errors and projection.sites[0] not in errors:
            widths = projection.linear.local_widths
            for site, own in zip(
                projection.sites, weight[: sum(widths)].split(widths), strict=True
            ):
                errors[site] = metrics.rounding_errors(own, inputs.flatten(0, -2))
        return metrics.perturb_(weight.clone(memory_format=torch.contiguous_format))

    for site, projection in _projections(worker).items():
        if part_of(site) in parts:
            _change_weight(worker, projection, partial(perturbed, projection))
    for site, block in worker.structure.moe_blocks.items() if EXPERTS in parts else ():
        _perturb_experts(worker, block)
        if measures_errors:
            keep_expert_inputs(worker, RTN_HOOKS, site, worker.state(_State).expert_inputs)


@hook
def round_weights(worker: Worker) -> None:
    """Round every dense projection's weight to INT4, as a plain W4A16 export does."""

    def to_int4(weight: Tensor, _: Tensor) -> Tensor:
        blocks = weight.split(max(1, _BLOCK_ELEMENTS // weight.shape[1]))
        return torch.cat([metrics.fake_quantize(rows, W4A16).to(weight.dtype) for rows in blocks])

    for projection in _projections(worker).values():
        _change_weight(worker, projection, to_int4)


@hook
def round_inputs(worker: Worker) -> None:
    """Round every dense projection's inputs to INT8, with a scale for each token."""

    def to_int8(inputs: Tensor) -> Tensor:
        return metrics.fake_quantize(inputs, INT8).to(inputs.dtype)

    def before(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        rounded = change(worker.adapter.dequantized_input(args[0])) if args else None
        return args if rounded is None else (rounded, *args[1:])

    change = worker.hooked.guarded_change(RTN_HOOKS, to_int8)
    for projection in _projections(worker).values():
        worker.hooked.keep(projection.module.register_forward_pre_hook(before))


@hook
def round_cache(worker: Worker) -> None:
    """Round keys and values to FP8 at a scale of 1, as `--kv-cache-dtype fp8` does."""

    def to_fp8(cached: Tensor) -> Tensor:
        rounded = guarded(cached)
        worker.state(_State).has_rounded_cache = True
        return cached if rounded is None else rounded

    guarded = worker.hooked.guarded_change(RTN_HOOKS, metrics.to_fp8)
    for layer in worker.structure.layers.values():
        worker.hooked.keep(worker.adapter.changing_cache(layer, to_fp8))


@worker_call
def has_rounded_cache(worker: Worker) -> bool:
    return worker.state(_State).has_rounded_cache


@worker_call
def measured_errors(worker: Worker) -> tuple[dict[str, RoundingErrors], Tensors]:
    """Return each dense projection's errors, and for one expert of each block its real inputs."""
    state = worker.state(_State)
    return state.errors, state.expert_inputs


def _projections(worker: Worker) -> dict[str, Projection]:
    """The dense projections that a recipe quantizes: all but the routers."""
    return {
        site: projection
        for site, projection in worker.structure.projections.items()
        if ROUTERS.isdisjoint(site.split("."))
    }


def _change_weight(
    worker: Worker, projection: Projection, change: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Run a projection on `change(weight, inputs)`. A packed weight is read through its kernel."""

    def changed(inputs: Tensor, weight: Tensor | None, multiply: Callable[..., Tensor]) -> Tensor:
        if weight is None or weight.shape[1] != inputs.shape[-1]:
            columns = torch.arange(inputs.shape[-1], device=inputs.device)
            one_hot = (some[:, None] == columns for some in columns.split(_ONE_HOT_ROWS))
            weight = torch.cat([multiply(rows.to(inputs.dtype)) for rows in one_hot]).T
        return change(weight, inputs)

    guarded = worker.hooked.guarded_change(RTN_HOOKS, changed)
    worker.hooked.keep(worker.adapter.changing_weight(projection.module, guarded))


def _perturb_experts(worker: Worker, block: MoEBlock) -> None:
    """Perturb a block's experts where the kernel keeps them, so one layer's are copied at most."""
    originals: list[tuple[Tensor, Tensor]] = []

    def perturb(_: list[Any]) -> None:
        for weight in worker.adapter.expert_weights(block.experts):
            originals.append((weight, weight.clone()))
            metrics.perturb_(weight)

    def restore(*_: Any) -> None:
        while originals:
            weight, original = originals.pop()
            weight.copy_(original)

    worker.hooked.before(RTN_HOOKS, block.module, perturb)
    worker.hooked.keep(block.module.register_forward_hook(restore, always_call=True))
