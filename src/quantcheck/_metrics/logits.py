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
_RUN = 128


def compare_logits(reference: Tensor, quantized: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """TOKEN_STATISTICS, each [T] or [T, CHOICES], from logits [T, V] and next tokens [T].

    KL is KL(reference || quantized) in nats. The vocabularies may differ by padding: columns that
    only the reference has are dropped, and those that only QUANT has keep their probability.
    """
    reference = reference[:, : quantized.shape[1]]
    best_p, best_q = _likeliest(reference), _likeliest(quantized)
    budget = _BLOCK_ELEMENTS["cpu" if reference.is_cpu else "accelerator"]
    rows = max(1, budget // reference.shape[1])
    whole = (reference, quantized, targets[:, None], best_p, best_q)
    blocks = [_compare_block(*it) for it in zip(*(it.split(rows) for it in whole), strict=True)]
    found = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
    agrees = (best_p[:, 0] == best_q[:, 0]) & ~found["nll_quantized"].isnan()
    return found | {"agrees": agrees, "choices_reference": best_p, "choices_quantized": best_q}


def _compare_block(
    reference: Tensor, quantized: Tensor, targets: Tensor, best_p: Tensor, best_q: Tensor
) -> dict[str, Tensor]:
    # A masked token is -inf, and 0 * -inf must count as 0.
    log_p, log_q = (it.float().log_softmax(-1).clamp_(min=-1e30) for it in (reference, quantized))
    gap = log_p - log_q[:, : log_p.shape[1]]
    found = {
        "nll_reference": -log_p.gather(1, targets)[:, 0],
        "nll_quantized": -log_q.gather(1, targets)[:, 0],
        "probabilities_reference": log_p.gather(1, best_p).exp_(),
        "probabilities_quantized": log_q.gather(1, best_q).exp_(),
        "logit_error": _spread(gap) / _spread(log_p).clamp_(min=1e-12),
    }
    p = log_p.exp()
    return found | {
        "kl": gap.mul_(p).sum(-1).clamp_(min=0),
        "entropy_reference": -log_p.mul_(p).sum(-1),
        "entropy_quantized": -torch.exp(log_q, out=p.resize_as_(log_q)).mul_(log_q).sum(-1),
    }


def _likeliest(logits: Tensor) -> Tensor:
    """Ids [T, CHOICES]. 16-bit logits often tie, and then the lowest id comes first.

    Only the runs of columns with the highest peaks are sorted, which is far quicker than `topk`.
    """
    width = logits.shape[1]
    if width % _RUN:
        logits = torch.nn.functional.pad(logits, (0, -width % _RUN), value=-torch.inf)
    runs = _highest(logits.unflatten(1, (-1, _RUN)).amax(-1), CHOICES).sort().values
    ids = (runs[:, :, None] * _RUN + torch.arange(_RUN, device=logits.device)).flatten(1)
    return ids.gather(1, _highest(logits.gather(1, ids), min(CHOICES, width)))


def _highest(rows: Tensor, count: int) -> Tensor:
    return rows.float().sort(descending=True, stable=True).indices[:, :count]


def _spread(rows: Tensor) -> Tensor:
    """Logits mean the same after any shift, so only their spread counts."""
    return (rows - rows.mean(-1, keepdim=True)).norm(dim=-1)
