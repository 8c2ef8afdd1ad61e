"""The rounding errors that the driver measures: those of the routed experts and of `lm_head`."""

import torch
from torch import Tensor
from torch.nn import functional

from quantcheck._checks.logits.metrics import plain_kl
from quantcheck._checks.logits.stored_lm_head import StoredLMHead
from quantcheck._checks.rtn import metrics
from quantcheck._checks.weights.matrices import Weights
from quantcheck._schema import sites
from quantcheck._schema.measurements import RoundingErrors

_LM_HEAD_TOKENS, _LIKELIEST = 128, 16


def expert_errors(weights: Weights, site: str, inputs: Tensor) -> dict[str, RoundingErrors]:
    """Measure one expert's projections on inputs [T, H], by site. Empty if it can't be read.

    No engine shows what reaches `down_proj`. Only its peaks matter here, so SwiGLU stands in for
    any gated activation, and squared ReLU for any other.
    """
    experts, _, index = site.rpartition(".")
    found = {}
    for role in ("gate_proj", "up_proj", "down_proj"):
        matrix = weights.matrices.get(f"{sites.group_of(site)}/{index}/{role}")
        shape = weights.shape(matrix) if matrix else None
        if matrix and shape and (read := weights.read([(matrix, shape)])[0]):
            found[role] = read[0].float()
    if not {"up_proj", "down_proj"} <= found.keys():
        return {}
    # Latent experts read a projection of the block's input.
    inputs = inputs[:, : found["up_proj"].shape[1]].float()
    up = inputs @ found["up_proj"].T
    gate = found.get("gate_proj")
    hidden = up.relu().square() if gate is None else functional.silu(inputs @ gate.T) * up
    return {
        f"{experts}.0.{role}": metrics.rounding_errors(
            weight, hidden if role == "down_proj" else inputs
        )
        for role, weight in found.items()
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
