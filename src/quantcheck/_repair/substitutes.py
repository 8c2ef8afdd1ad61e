"""In the workers: give modules other weights for a while, and measure how far the logits move.

A substitution is undone by its key. Modules that another pipeline stage holds are passed over.
"""

from collections import defaultdict
from contextlib import ExitStack

from torch import Tensor

from quantcheck._checks.logits.metrics import plain_kl
from quantcheck._hooks.rpc import Tensors, worker_call
from quantcheck._hooks.worker import Worker


class _State:
    # The logits [R, V] that `kl_from_held` compares with.
    logits: Tensor

    def __init__(self) -> None:
        self.substitutions = defaultdict[str, ExitStack](ExitStack)


@worker_call
def substitute(worker: Worker, key: str, tensors: Tensors) -> None:
    """Substitute projections, whose `tensors` are named `weight/SITE` and `bias/SITE`."""
    for projection in worker.structure.projections.values():
        weights, biases = (
            [tensors[name] for site in projection.sites if (name := f"{leaf}/{site}") in tensors]
            for leaf in ("weight", "bias")
        )
        if len(weights) == len(projection.sites):
            substitution = worker.adapter.substitute(projection.module, weights, biases)
            worker.state(_State).substitutions[key].enter_context(substitution)


@worker_call
def substitute_experts(worker: Worker, key: str, site: str, tensors: Tensors) -> None:
    """Substitute an MoE block's routed experts, whose `tensors` are named `weight/EXPERT/ROLE`."""
    experts: dict[int, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        leaf, expert, role = name.split("/")
        experts[int(expert)][f"{leaf}/{role}"] = tensor
    if block := worker.structure.moe_blocks.get(site):
        in_order = [experts[number] for number in sorted(experts)]
        substitution = worker.adapter.substitute_experts(block.module, in_order)
        worker.state(_State).substitutions[key].enter_context(substitution)


@worker_call
def undo_substitution(worker: Worker, key: str) -> None:
    worker.state(_State).substitutions.pop(key, ExitStack()).close()


@worker_call
def hold_logits(worker: Worker, rows: list[int]) -> None:
    """Keep the logits of these rows of the last pass."""
    if worker.adapter.is_last:
        worker.state(_State).logits = worker.logits(rows)


@worker_call
def kl_from_held(worker: Worker, rows: list[int]) -> float | None:
    """Return the mean KL between these rows of the last pass and the logits that were held."""
    if not worker.adapter.is_last:
        return None
    return float(plain_kl(worker.logits(rows), worker.state(_State).logits).mean())
