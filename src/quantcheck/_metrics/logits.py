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
    # Every block works in the same memory. Fresh pages would cost more than the arithmetic.
    scratch = torch.empty(
        4, rows * quantized.shape[1], dtype=torch.float32, device=reference.device
    )
    split = zip(*(it.split(rows) for it in whole), strict=True)
    blocks = [_compare_block(scratch, *block) for block in split]
    found = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
    agrees = (best_p[:, 0] == best_q[:, 0]) & ~found["nll_quantized"].isnan()
    return found | {"agrees": agrees, "choices_reference": best_p, "choices_quantized": best_q}


def _compare_block(
    scratch: Tensor,
    reference: Tensor,
    quantized: Tensor,
    targets: Tensor,
    best_p: Tensor,
    best_q: Tensor,
) -> dict[str, Tensor]:
    log_p, p = _distribution(reference, scratch[0], scratch[1])
    log_q, q = _distribution(quantized, scratch[2], scratch[3])
    found = {
        "nll_reference": -log_p.gather(1, targets)[:, 0],
        "nll_quantized": -log_q.gather(1, targets)[:, 0],
        "probabilities_reference": p.gather(1, best_p),
        "probabilities_quantized": q.gather(1, best_q),
        "entropy_quantized": -q.mul_(log_q).sum(-1),
    }
    # From here on, QUANT's two are written over.
    spare, gap = q[:, : p.shape[1]], log_q[:, : p.shape[1]].sub_(log_p)
    return found | {
        "kl": torch.mul(p, gap, out=spare).sum(-1).clamp_(max=0).abs_(),
        "entropy_reference": -p.mul_(log_p).sum(-1),
        "logit_error": _spread_(gap) / _spread_(log_p).clamp_(min=1e-12),
    }


def _distribution(logits: Tensor, for_logs: Tensor, for_chances: Tensor) -> tuple[Tensor, Tensor]:
    logs, chances = (it[: logits.numel()].view(logits.shape) for it in (for_logs, for_chances))
    torch.log_softmax(chances.copy_(logits), -1, out=logs)
    torch.softmax(logs, -1, out=chances)
    # A masked token is -inf, and 0 * -inf must count as 0.
    return logs.clamp_(min=-1e30), chances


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


def _spread_(rows: Tensor) -> Tensor:
    """Logits mean the same after any shift, so only their spread counts. It centres the rows."""
    return rows.sub_(rows.mean(-1, keepdim=True)).norm(dim=-1)
