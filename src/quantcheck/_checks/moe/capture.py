"""In the workers: the experts that tokens choose, and each expert's outputs when forced."""

import inspect
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck._checks.probes.capture import ProbeState, comparison_of
from quantcheck._checks.probes.metrics import NOISE, probe_rows
from quantcheck._checks.probes.prober import Prober
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.adapter import ModelAdapter
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.norms import Affine
from quantcheck._hooks.ranks import whole
from quantcheck._hooks.rpc import hook, worker_call
from quantcheck._hooks.structure import ModelStructure, MoEBlock, expert_count, experts_per_token
from quantcheck._hooks.worker import Worker

ROUTING_HOOKS = "routing"
_PROBE_ROWS, _KEPT_ROWS = 16, 32
_EXPERTS_AT_ONCE = 16
# A router logit this far from 0 saturates a softmax or a sigmoid.
_DECISIVE = 30.0
_Steps = dict[str, list[tuple[Tensor, Tensor]]]


class RoutingHooks:
    """Notes the experts that each token is sent to, after any bias or grouping in the router.

    Choices stay on the device until they are read, so watching costs no sync.
    """

    def __init__(self, hooked: HookedPass, structure: ModelStructure) -> None:
        self._hooked = hooked
        # By the MoE block's site, for each step: its tokens, and their experts.
        self._sent: _Steps = defaultdict(list)
        # The same from the router's output, for experts that are given dense weights.
        self._routed: _Steps = defaultdict(list)
        for site, block in structure.moe_blocks.items():
            note = hooked.guarded(ROUTING_HOOKS, partial(self._note, self._sent[site]))
            hooked.keep(hooked.adapter.at_choices(block.experts, note))
            if block.router is not None:
                hooked.after(ROUTING_HOOKS, block.router, partial(self._note_router, site))

    def choices(self) -> dict[str, Tensor]:
        """Return each token's experts [T, k], by the MoE block's site."""
        found = {}
        for site, sent in self._sent.items():
            if steps := sent or self._routed[site]:
                tokens, chosen = (torch.cat(parts).cpu() for parts in zip(*steps, strict=True))
                found[site] = chosen.new_zeros(self._hooked.size, chosen.shape[1])
                found[site][tokens] = chosen
        return found

    def _note(self, steps: list[tuple[Tensor, Tensor]], chosen: Tensor) -> None:
        tokens, chosen = self._hooked.tokens, chosen.reshape(-1, chosen.shape[-1])
        steps.append((tokens, chosen[: len(tokens)].to(torch.long, copy=True)))

    def _note_router(self, site: str, values: list[Any]) -> None:
        config = self._hooked.adapter.config
        indices = [
            value for value in values if isinstance(value, Tensor) and not value.is_floating_point()
        ]
        logits = self._hooked.per_token(values, expert_count(config))
        chosen = indices[0] if indices else logits[0].topk(experts_per_token(config)).indices
        self._note(self._routed[site], chosen)


@hook
def watch_routing(worker: Worker) -> None:
    """Capture the experts [T, k] that each token is sent to, as `routing/SITE`."""
    hooked = worker.hooked
    routing = RoutingHooks(hooked, worker.structure)

    def store() -> None:
        for site, chosen in routing.choices().items():
            hooked.results[f"routing/{site}"] = chosen

    hooked.at_end(store)


def keep_expert_inputs(worker: Worker, name: str, site: str, kept: dict[str, Tensor]) -> None:
    """Keep, by its site, the inputs of the expert that most tokens of the first step go to."""
    hooked, block = worker.hooked, worker.structure.moe_blocks[site]
    inputs: list[Tensor] = []
    routed: list[Tensor] = []

    def note_inputs(values: list[Any]) -> None:
        if not inputs:
            if not (rows := hooked.per_token(values[:1], worker.structure.hidden_size)):
                raise UnmeasurableError("an MoE block's inputs could not be read")
            inputs.append(rows[0].to("cpu", copy=True))

    def note_choices(chosen: Tensor) -> None:
        routed.append(chosen.reshape(-1, chosen.shape[-1]).to("cpu", torch.long, copy=True))

    def keep() -> None:
        for rows in inputs:
            chosen = (routed or [torch.zeros(len(rows), 1, dtype=torch.long)])[0][: len(rows)]
            expert = int(chosen.flatten().mode().values)
            own = rows[: len(chosen)][(chosen == expert).any(1)]
            kept[f"{site}.experts.{expert}"] = own[:: -(-len(own) // _KEPT_ROWS)].clone()

    hooked.before(name, block.module, note_inputs)
    hooked.keep(worker.adapter.at_choices(block.experts, hooked.guarded(name, note_choices)))
    hooked.at_end(keep)


@worker_call
def expert_inputs(worker: Worker, site: str) -> tuple[str | None, Tensor] | None:
    """Return the norm that the reference's MoE block reads, and inputs [T, H] to probe it with."""
    if site not in worker.structure.moe_blocks:
        return None
    wiring = worker.state(ProbeState).wiring
    inputs = probe_rows(wiring.inputs(site), torch.Generator().manual_seed(0))[NOISE]
    prober = Prober(worker.adapter, worker.structure, site.partition(".")[0])
    return wiring.norm_before(site, prober.norms), inputs[:_PROBE_ROWS]


@worker_call
def expert_outputs(
    worker: Worker,
    site: str,
    inputs: Tensor,
    sketch: Tensor,
    norm: tuple[str, Tensor] | None = None,
) -> Tensor | None:
    """Return each expert's outputs times `sketch` [H, S], as [E, T, S].

    Given the site and the gains of the reference's `norm`, the inputs go through this model's
    norm in its place.
    """
    if site not in worker.structure.moe_blocks:
        return None
    if norm is not None:
        name, gains = norm
        normalized = {f"rows/{name}": Affine(*gains).undo(inputs)}
        inputs = comparison_of(worker, site.partition(".")[0], normalized, 1.0).through_norm(name)
    return _run_every_expert(worker.adapter, worker.structure.moe_blocks[site], inputs, sketch)


def _run_every_expert(
    adapter: ModelAdapter, block: MoEBlock, inputs: Tensor, sketch: Tensor
) -> Tensor:
    """Return every expert's outputs for `inputs` [T, H], by the engine's kernel, times `sketch`."""
    count = expert_count(adapter.config)
    if block.router is None or not count:
        raise UnmeasurableError("the experts' router could not be found")
    batches, sketch = torch.arange(count).split(_EXPERTS_AT_ONCE), sketch.to(adapter.device)
    with ExitStack() as hooks:
        # A shared expert would add the same to every output, and has probes of its own.
        for shared in block.shared_experts:
            hooks.enter_context(shared.register_forward_hook(_zero_output))
        outputs = [
            _forced(adapter, block, block.router, inputs, experts) @ sketch for experts in batches
        ]
    return torch.cat(outputs).cpu()


def _zero_output(_: nn.Module, __: Any, output: Any) -> None:
    (output[0] if isinstance(output, tuple) else output).zero_()


def _forced(
    adapter: ModelAdapter, block: MoEBlock, router: nn.Module, inputs: Tensor, experts: Tensor
) -> Tensor:
    """Return the block's outputs [E, T, H] with the router forced to each of `experts` in turn."""
    choice = experts.repeat_interleave(len(inputs)).to(adapter.device)[:, None]
    calls = []

    def force(logits: Tensor) -> None:
        calls.append(True)
        logits.fill_(-_DECISIVE).view(len(choice), -1).scatter_(-1, choice, _DECISIVE)

    repeated = inputs.repeat(len(experts), 1).to(adapter.device, adapter.dtype)
    token_ids = {}
    if "input_ids" in inspect.signature(type(block.module).forward).parameters:
        token_ids["input_ids"] = adapter.as_step_input(_tokens_sent_to(router, choice[:, 0]))
    with adapter.at_logits(router, force), adapter.outside_step(len(repeated)):
        if block.is_bare:
            output = block.module(repeated, *_routing(router(repeated)))
        else:
            output = block.module(adapter.as_step_input(repeated), **token_ids)
    if not calls:
        raise UnmeasurableError("the engine routes inside its kernel, so no expert can be forced")
    output = whole(adapter, output[0] if isinstance(output, tuple) else output)
    return output.float().reshape(len(experts), len(inputs), -1)


def _tokens_sent_to(router: nn.Module, experts: Tensor) -> Tensor:
    """Return a token id for each of `experts`. A hash router chooses by a table [V, k] of those."""
    for table in (*router.parameters(), *router.buffers()):
        if table.ndim == 2 and table.dtype in (torch.int32, torch.int64):
            wanted, places = experts.unique(return_inverse=True)
            return (table == wanted[:, None, None]).any(2).int().argmax(1)[places].to(table.dtype)
    return torch.zeros_like(experts, dtype=torch.int32)


def _routing(routed: Any) -> list[Tensor]:
    """Return what experts take from a router: its choices and their weights, or its logits."""
    values = [
        value for value in (routed if isinstance(routed, tuple) else [routed]) if value is not None
    ]
    chosen = [value for value in values if not value.is_floating_point()]
    weights = [value for value in values if value.is_floating_point()]
    return [chosen[0], weights[-1]] if chosen else weights[:1]
