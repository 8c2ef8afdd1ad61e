"""Exact, full-vocabulary comparison of two sets of logits."""

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds

CHOICES = 3
# Elements that one float32 block may hold: an engine has already taken most of the device.
_BLOCK_ELEMENTS = {"cpu": 2**19, "accelerator": 2**23}
_RUN = 128
_LOWEST = -1e30


def compare_logits(reference: Tensor, quantized: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return TokenScores' columns, [T] or [T, CHOICES], from logits [T, V] and next tokens [T].

    KL is KL(reference || quantized) in nats. The vocabularies may differ by padding: columns that
    only the reference has are dropped, and those that only QUANT has keep their probability.
    """
    reference = reference[:, : quantized.shape[1]]
    budget = _BLOCK_ELEMENTS["cpu" if reference.is_cpu else "accelerator"]
    rows = max(1, budget // reference.shape[1])
    # Every block works in the same memory. Fresh pages would cost more than the arithmetic.
    scratch = torch.empty(
        4, rows * quantized.shape[1], dtype=torch.float32, device=reference.device
    )
    split = zip(reference.split(rows), quantized.split(rows), strict=True)
    blocks = [_reduce_block(scratch, *block) for block in split]
    sums = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
    found, log_best = {}, {}
    for side, logits in (("reference", reference), ("quantized", quantized)):
        runs, log_best[side] = sums[f"runs_{side}"], sums[f"best_{side}"].log()
        choices = found[f"choices_{side}"] = _likeliest(logits, runs)
        picked = logits.gather(1, torch.cat([targets[:, None], choices], 1)).float()
        logs = _unmasked_(picked - runs.amax(1, keepdim=True) + log_best[side][:, None])
        found[f"nll_{side}"], found[f"probabilities_{side}"] = -logs[:, 0], logs[:, 1:].exp()
        found[f"entropy_{side}"] = -sums[f"mean_{side}"] - log_best[side]
    is_same = found["choices_reference"][:, 0] == found["choices_quantized"][:, 0]
    kl = log_best["reference"] - log_best["quantized"] - sums["mean_gap"]
    return found | {
        "kl": kl.clamp(min=0),
        "agrees": is_same & ~found["nll_quantized"].isnan(),
        "logit_error": sums["spread_gap"] / sums["spread_reference"].clamp(min=1e-12),
    }


def plain_kl(reference: Tensor, other: Tensor) -> Tensor:
    """Return only the KL [T], from two sets of logits [T, V] with one vocabulary."""
    rows = max(1, _BLOCK_ELEMENTS["cpu" if other.is_cpu else "accelerator"] // other.shape[1])
    found = []
    for block in zip(reference.split(rows), other.split(rows), strict=True):
        p, q = (_unmasked_(logits.float().log_softmax(-1)) for logits in block)
        found.append(q.sub_(p).mul_(p.exp_()).sum(-1))
    return -torch.cat(found)


def _reduce_block(scratch: Tensor, reference: Tensor, quantized: Tensor) -> dict[str, Tensor]:
    """Compute every sum that needs a pass over the vocabulary, for one block of tokens.

    A log-probability is the logit less the highest, plus the log of the best probability. That
    last term is added to the sums afterwards, so each side needs only one softmax.
    """
    x, p, runs_p = _distribution(reference, scratch[0], scratch[1])
    y, q, runs_q = _distribution(quantized, scratch[2], scratch[3])
    found = {
        "runs_reference": runs_p,
        "runs_quantized": runs_q,
        "best_reference": p.amax(-1),
        "best_quantized": q.amax(-1),
        "mean_quantized": q.mul_(y).sum(-1),
    }
    # From here on, QUANT's two are written over.
    spare, gap = q[:, : p.shape[1]], y[:, : p.shape[1]].sub_(x)
    return found | {
        "mean_gap": torch.mul(p, gap, out=spare).sum(-1),
        "mean_reference": p.mul_(x).sum(-1),
        "spread_gap": _spread_(gap),
        "spread_reference": _spread_(x),
    }


def _distribution(logits: Tensor, *scratch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits less the highest, the probabilities, and each run of columns' peak."""
    wide, probabilities = (buffer[: logits.numel()].view(logits.shape) for buffer in scratch)
    torch.softmax(wide.copy_(logits), -1, out=probabilities)
    whole = wide.shape[1] // _RUN * _RUN
    runs = wide[:, :whole].unflatten(1, (whole // _RUN, _RUN)).amax(-1)
    if whole < wide.shape[1]:
        runs = torch.cat([runs, wide[:, whole:].amax(-1, keepdim=True)], 1)
    return _unmasked_(wide.sub_(runs.amax(-1, keepdim=True))), probabilities, runs


def _likeliest(logits: Tensor, runs: Tensor) -> Tensor:
    """Return the top ids [T, CHOICES]. 16-bit logits often tie, and then the lowest id is first.

    Only the runs of columns with the highest peaks are searched, which is far quicker than `topk`.
    """
    width = logits.shape[1]
    starts = _highest(runs, min(CHOICES, runs.shape[1])).sort().values * _RUN
    ids = (starts[:, :, None] + torch.arange(_RUN, device=logits.device)).flatten(1)
    values = logits.gather(1, ids.clamp(max=width - 1)).masked_fill(ids >= width, -torch.inf)
    return ids.gather(1, _highest(values, min(CHOICES, width)))


def _highest(rows: Tensor, count: int) -> Tensor:
    """Return the indices of each row's `count` highest values, lowest index first in a tie."""
    left, found = rows.float().clamp(min=_LOWEST), []
    for _ in range(count):
        found.append(left.argmax(1, keepdim=True))
        left.scatter_(1, found[-1], -torch.inf)
    return torch.cat(found, 1)


def _unmasked_(logs: Tensor) -> Tensor:
    return logs.nan_to_num_(torch.nan, torch.inf, thresholds.SUPPRESSED_LOGPROB)


def _spread_(rows: Tensor) -> Tensor:
    """Centre the rows in place and return their norms: logits mean the same after any shift."""
    return rows.sub_(rows.mean(-1, keepdim=True)).norm(dim=-1)
