"""In the workers: teacher forcing through cached decoding."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from quantcheck._checks.logits.capture import ReferenceStates, score_blocks
from quantcheck._hooks.rpc import Tensors, hook, worker_call
from quantcheck._hooks.worker import Worker


class TeacherForcing:
    """A logits filter that keeps the real logits and makes the sampler take given tokens."""

    def __init__(self, continuations: list[list[int]]) -> None:
        self._continuations = continuations
        self._calls: Counter[int] = Counter()
        # (request, step): logits. Step 0 is the prefill's.
        self.logits: dict[tuple[int, int], Tensor] = {}

    def __call__(self, logits: Tensor, requests: list[int]) -> Tensor:
        real = logits.to("cpu", copy=True)
        forced = torch.full_like(logits, -1e4)
        for row, request in enumerate(requests):
            step, tokens = self._calls[request], self._continuations[request]
            self._calls[request] += 1
            self.logits[request, step] = real[row]
            forced[row, tokens[min(step, len(tokens) - 1)]] = 0
        return forced


@dataclass(slots=True)
class _State:
    # The real logits of the last teacher-forced pass, until they are scored.
    logits: dict[tuple[int, int], Tensor] = field(default_factory=dict)


@hook
def force_tokens(worker: Worker, continuations: list[list[int]]) -> None:
    """Make each request generate its continuation, and keep the logits that it really gave."""
    forcing = TeacherForcing(continuations)
    worker.state(_State).logits = forcing.logits
    worker.hooked.keep(worker.adapter.filtering_logits(forcing))


@worker_call
def score_steps(
    worker: Worker, steps: list[tuple[int, int]], targets: list[int], reference: ReferenceStates
) -> Tensors | None:
    """Score these (request, step) pairs of the last teacher-forced pass, and free its logits."""
    state = worker.state(_State)
    logits, state.logits = state.logits, {}

    def own_logits(block: slice) -> Tensor:
        return torch.stack([logits[step] for step in steps[block]]).to(worker.adapter.device)

    return score_blocks(worker, own_logits, targets, reference)
