"""In the workers: the logprobs of a continuation's tokens."""

import torch
from torch import Tensor

from quantcheck._checks.logits.stored_lm_head import TOKENS_AT_ONCE
from quantcheck._hooks.rpc import worker_call
from quantcheck._hooks.worker import Worker


@worker_call
def target_logprobs(worker: Worker, rows: list[int], targets: list[int]) -> Tensor | None:
    """Return [R, 2]: each target's logprob at its row of the last pass, and the likeliest's."""
    if not worker.adapter.is_last:
        return None
    found = []
    for start in range(0, len(rows), TOKENS_AT_ONCE):
        block = slice(start, start + TOKENS_AT_ONCE)
        logprobs = worker.logits(rows[block]).float().log_softmax(-1)
        ids = torch.tensor(targets[block], device=logprobs.device)[:, None]
        found.append(torch.cat([logprobs.gather(1, ids), logprobs.amax(1, keepdim=True)], 1))
    return torch.cat(found).cpu()
