"""Routed experts: which ones the tokens choose, and each one's answer when the choice is forced."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.adapter import ModelAdapter
from quantcheck._hooks.hooked_pass import HookedPass
from quantcheck._hooks.ranks import whole
from quantcheck._hooks.structure import ModelStructure, MoEBlock

TAP = "routing"
PROBE_ROWS = 16
_EXPERTS_AT_ONCE = 16
# A router logit this far from 0 saturates a softmax or a sigmoid.
_DECISIVE = 30.0
_Steps = dict[str, list[tuple[Tensor, Tensor]]]


def expert_count(config: Any) -> int:
    return _setting(
        config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
    )


def experts_per_token(config: Any) -> int:
    return _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 1


class RoutingHooks:
    """The experts that each token is sent to, after any bias or grouping that the router applies.

    Choices stay on the device until they are read, so watching costs no sync.
    """

    def __init__(self, sweep: HookedPass, structure: ModelStructure) -> None:
        self._sweep = sweep
        # By the mixture's site, for each step: its tokens, and their experts.
        self._sent: _Steps = defaultdict(list)
        # The same from the router's output, for experts that are given dense weights.
        self._routed: _Steps = defaultdict(list)
        for site, mixture in structure.mixtures.items():
            experts = mixture.module if mixture.is_bare else mixture.module.get_submodule("experts")
            note = sweep.guarded(TAP, partial(self._note, self._sent[site]))
            sweep.keep(sweep.host.at_choices(experts, note))
            if mixture.router is not None:
                sweep.after(TAP, mixture.router, partial(self._note_router, site))

    def choices(self) -> dict[str, Tensor]:
        """Each token's experts [T, k], by the mixture's site."""
        found = {}
        for site, sent in self._sent.items():
            if steps := sent or self._routed[site]:
                tokens, chosen = (torch.cat(parts).cpu() for parts in zip(*steps, strict=True))
                found[site] = chosen.new_zeros(self._sweep.size, chosen.shape[1])
                found[site][tokens] = chosen
        return found

    def _note(self, steps: list[tuple[Tensor, Tensor]], chosen: Tensor) -> None:
        tokens, chosen = self._sweep.tokens, chosen.reshape(-1, chosen.shape[-1])
        steps.append((tokens, chosen[: len(tokens)].to(torch.long, copy=True)))

    def _note_router(self, site: str, values: list[Any]) -> None:
        config = self._sweep.host.config
        indices = [it for it in values if isinstance(it, Tensor) and not it.is_floating_point()]
        logits = self._sweep.per_token(values, expert_count(config))
        chosen = indices[0] if indices else logits[0].topk(experts_per_token(config)).indices
        self._note(self._routed[site], chosen)


def expert_answers(host: ModelAdapter, mixture: MoEBlock, rows: Tensor, sketch: Tensor) -> Tensor:
    """Every expert's answer to rows [T, H], by the engine's own kernel, times `sketch` [H, S]."""
    count = expert_count(host.config)
    if mixture.router is None or not count:
        raise UnmeasurableError("the experts' router could not be found")
    batches, sketch = torch.arange(count).split(_EXPERTS_AT_ONCE), sketch.to(host.device)
    with ExitStack() as hooks:
        # A shared expert would add the same to every answer, and has probes of its own.
        for shared in mixture.shared_experts:
            hooks.enter_context(shared.register_forward_hook(_silence))
        answers = [_forced(host, mixture, mixture.router, rows, some) @ sketch for some in batches]
    return torch.cat(answers).cpu()


def _silence(_: nn.Module, __: Any, output: Any) -> None:
    (output[0] if isinstance(output, tuple) else output).zero_()


def _forced(
    host: ModelAdapter, mixture: MoEBlock, router: nn.Module, rows: Tensor, experts: Tensor
) -> Tensor:
    choice = experts.repeat_interleave(len(rows)).to(host.device)[:, None]
    calls = []

    def force(logits: Tensor) -> None:
        calls.append(True)
        logits.fill_(-_DECISIVE).view(len(choice), -1).scatter_(-1, choice, _DECISIVE)

    inputs = rows.repeat(len(experts), 1).to(host.device, host.dtype)
    with host.at_logits(router, force), host.outside_step(len(inputs)):
        if mixture.is_bare:
            output = mixture.module(inputs, *_routing(router(inputs)))
        else:
            output = mixture.module(host.as_step_input(inputs))
    if not calls:
        raise UnmeasurableError("the engine routes inside its kernel, so no expert can be forced")
    output = whole(host, output[0] if isinstance(output, tuple) else output)
    return output.float().reshape(len(experts), len(rows), -1)


def _routing(routed: Any) -> list[Tensor]:
    """What experts take of a router's results: its choices and their weights, or its logits."""
    values = [it for it in (routed if isinstance(routed, tuple) else [routed]) if it is not None]
    chosen = [it for it in values if not it.is_floating_point()]
    weights = [it for it in values if it.is_floating_point()]
    return [chosen[0], weights[-1]] if chosen else weights[:1]


def _setting(config: Any, *names: str) -> int:
    return next((int(getattr(config, name)) for name in names if getattr(config, name, None)), 0)
