"""Exact, full-vocabulary comparison of two sets of logits."""

import torch
from torch import Tensor

TOKEN_STATISTICS = (
    "kl",
    "agrees",
    "nll_reference",
    "nll_quantized",
    "entropy_reference",
    "entropy_quantized",
    "logit_error",
    "choices_reference",
    "probabilities_reference",
    "choices_quantized",
    "probabilities_quantized",
)
CHOICES = 3
# Elements that one float32 block may hold: an engine has already taken most of the device.
_BLOCK_ELEMENTS = {"cpu": 2**19, "accelerator": 2**23}


def compare_logits(reference: Tensor, quantized: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """TOKEN_STATISTICS, each [T] or [T, CHOICES], from logits [T, V] and next tokens [T].

    KL is KL(reference || quantized) in nats. The vocabularies may differ by padding: columns that
    only the reference has are dropped, and those that only QUANT has keep their probability.
    """
    budget = _BLOCK_ELEMENTS["cpu" if reference.is_cpu else "accelerator"]
    rows = max(1, budget // reference.shape[1])
    blocks = zip(reference.split(rows), quantized.split(rows), targets.split(rows), strict=True)
    columns = zip(*(_compare_block(*block) for block in blocks), strict=True)
    return {name: torch.cat(parts) for name, parts in zip(TOKEN_STATISTICS, columns, strict=True)}


def _compare_block(reference: Tensor, quantized: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    shared = min(reference.shape[1], quantized.shape[1])
    # A masked token is -inf, and 0 * -inf must count as 0.
    floor = -1e30
    log_p = reference[:, :shared].float().log_softmax(-1).clamp_(min=floor)
    log_q_all = quantized.float().log_softmax(-1).clamp_(min=floor)
    log_q = log_q_all[:, :shared]
    p, gap = log_p.exp(), log_p - log_q
    picked = targets[:, None]
    best_p, best_q = log_p.argmax(-1), log_q_all.argmax(-1)
    return (
        (p * gap).sum(-1).clamp_(min=0),
        (best_p == best_q) & ~log_q_all[:, 0].isnan(),
        -log_p.gather(1, picked)[:, 0],
        -log_q.gather(1, picked)[:, 0],
        -(p * log_p).sum(-1),
        -(log_q_all.exp() * log_q_all).sum(-1),
        _spread(gap) / _spread(log_p).clamp(min=1e-12),
        *_likeliest(log_p, best_p),
        *_likeliest(log_q_all, best_q),
    )


def _likeliest(log_p: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
    """Ids and probabilities [T, CHOICES]. 16-bit logits often tie, and then `best` comes first."""
    others = log_p.scatter(1, best[:, None], -torch.inf).topk(min(CHOICES, log_p.shape[1]) - 1)
    ids = torch.cat([best[:, None], others.indices], dim=1)
    return ids, log_p.gather(1, ids).exp()


def _spread(rows: Tensor) -> Tensor:
    """Logits mean the same after any shift, so only their spread counts."""
    return (rows - rows.mean(-1, keepdim=True)).norm(dim=-1)
