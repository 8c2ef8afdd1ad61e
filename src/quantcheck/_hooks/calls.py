"""The worker calls that belong to no check: describe the model, and run a pass with hooks."""

from dataclasses import dataclass

from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.rpc import Hook, Tensors, per_rank_call, worker_call
from quantcheck._hooks.structure import expert_count
from quantcheck._hooks.worker import Worker
from quantcheck._schema import sites


@dataclass(frozen=True, slots=True)
class PipelineStage:
    """What one pipeline stage holds."""

    layers: list[str]
    moe_blocks: list[str]
    # The groups of its vision tower's sites.
    tower: list[str]
    expert_count: int
    hidden_size: int
    kernels: list[str]
    emulated: list[str]


@worker_call
def describe(worker: Worker) -> PipelineStage:
    structure, tower = worker.structure, worker.tower
    return PipelineStage(
        list(structure.layers),
        list(structure.moe_blocks),
        list(dict.fromkeys(map(sites.group_of, tower.projections | tower.norms))),
        expert_count(worker.adapter.config),
        structure.hidden_size,
        *worker.adapter.kernels(),
    )


@worker_call
def begin_pass(
    worker: Worker, lengths: list[int], hooks: list[Hook], followed: bool, clears_cache: bool
) -> None:
    """Attach hooks, in this order, for one batch of sequences of these lengths."""
    if clears_cache:
        worker.adapter.clear_cache()
    worker.hooked = HookedPass(worker.adapter, lengths)
    if followed:
        worker.hooked.follow_steps()
    for hook in hooks:
        hook.attach(worker)


@per_rank_call
def end_pass(worker: Worker, followed: bool) -> tuple[dict[str, str], dict[str, float]]:
    """Detach the hooks. Returns their errors, and the checksums by which ranks are compared."""
    worker.hooked.close()
    if followed:
        worker.hooked.require_every_token_once()
    checksums = {
        name: float(tensor.float().nan_to_num(0, 0, 0).abs().sum())
        for name, tensor in _captured(worker).items()
    }
    return worker.hooked.problems, checksums


@worker_call
def take(worker: Worker, names: list[str]) -> Tensors:
    """Return those of the named tensors that this stage captured in the last pass."""
    captured = _captured(worker)
    return {name: captured[name] for name in names if name in captured}


def _captured(worker: Worker) -> Tensors:
    hooked = worker.hooked
    return hooked.results if hooked.hidden is None else hooked.results | {"hidden": hooked.hidden}
