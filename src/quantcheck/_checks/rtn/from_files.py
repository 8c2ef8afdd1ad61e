"""The rounding errors that the driver measures: those of the routed experts and of `lm_head`."""

import torch
from torch import Tensor

from quantcheck._checks.logits.metrics import plain_kl
from quantcheck._checks.logits.stored_lm_head import StoredLMHead
from quantcheck._checks.moe.from_files import run_expert
from quantcheck._checks.rtn import metrics
from quantcheck._checks.weights.matrices import Weights
from quantcheck._schema import sites
from quantcheck._schema.measurements import RoundingErrors

_LM_HEAD_TOKENS, _LIKELIEST = 128, 16


def expert_errors(weights: Weights, site: str, inputs: Tensor) -> dict[str, RoundingErrors]:
    """Measure one expert's projections on inputs [T, H], by site. Empty if it can't be read."""
    return {
        f"{sites.parent_of(site)}.0.{role}": metrics.rounding_errors(*pair)
        for role, pair in run_expert(weights, site, inputs).items()
    }


def lm_head_sensitivity(lm_head: StoredLMHead, hidden: Tensor) -> tuple[float, RoundingErrors]:
    """Return the mean KL that perturbing `lm_head` costs on hidden states [T, H], and its errors.

    Only the rows of each position's likeliest tokens are rounded, as the rest hardly move KL.
    """
    hidden = metrics.sample(hidden, _LM_HEAD_TOKENS)
    logits, likeliest = lm_head.logits(hidden).float().topk(_LIKELIEST)
    ids, places = likeliest.unique(return_inverse=True)
    size = len(lm_head.blocks[0])
    rows = torch.stack([lm_head.blocks[row // size][row % size] for row in ids.tolist()]).float()
    moved = (hidden.float() @ (metrics.perturb_(rows.clone()) - rows).T).gather(1, places)
    if lm_head.soft_cap:
        moved *= 1 - (logits / lm_head.scale / lm_head.soft_cap).square()
    kl = plain_kl(logits, logits + lm_head.scale * moved).mean()
    return float(kl), metrics.rounding_errors(rows, hidden)
