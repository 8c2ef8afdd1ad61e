"""Teacher forcing through cached decoding."""

from collections import Counter

import torch
from torch import Tensor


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
