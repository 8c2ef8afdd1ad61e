"""One expert run from its stored weights, since no engine shows what reaches its `down_proj`."""

import math

from torch import Tensor
from torch.nn import functional

from quantcheck._checks.weights.matrices import Weights
from quantcheck._schema import sites


def run_expert(weights: Weights, site: str, inputs: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each projection's weight and its inputs, by role. Empty if they can't be read.

    Only the size of `down_proj`'s inputs matters, so SwiGLU stands in for any gated activation,
    and squared ReLU for any other.
    """
    found = {}
    for role in ("gate_proj", "up_proj", "down_proj"):
        matrix = weights.matrices.get(f"{sites.group_of(site)}/{site.rpartition('.')[2]}/{role}")
        shape = weights.shape(matrix) if matrix else None
        if matrix and shape and (read := weights.read([(matrix, shape)])[0]):
            found[role] = read[0].float()
    if not {"up_proj", "down_proj"} <= found.keys():
        return {}
    # Latent experts read a projection of the block's input.
    inputs = inputs[:, : found["up_proj"].shape[1]].float()
    limit = weights.checkpoint.text_config.get("swiglu_limit") or math.inf
    up = (inputs @ found["up_proj"].T).clamp(-limit, limit)
    if (gate := found.get("gate_proj")) is None:
        hidden = up.relu().square()
    else:
        hidden = functional.silu((inputs @ gate.T).clamp(max=limit)) * up
    return {
        role: (weight, hidden if role == "down_proj" else inputs) for role, weight in found.items()
    }
