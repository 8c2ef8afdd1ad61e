"""KL where only the top-k logprobs of one side are known, or of both."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_Token = TypeVar("_Token")
# Logprobs come in float32, so a sum of probabilities is not known more closely than this.
_MIN_PROBABILITY = 1e-7


class Estimate(NamedTuple):
    kl: float
    lower_bound: float
    entropy: float


def estimate(p: Floats, q: Floats, others: Floats, entropy: float, top: int) -> Estimate:
    """KL(p || q) and q's entropy, from both sides' logprobs for q's `top` and any more.

    `others` are p's for its own likeliest, where q gave none, and `entropy` is p's. All other
    tokens as one make a lower bound. The estimate takes log(p / q) to vary among them as it does
    among the top, which adds half of that variance.
    """
    if not (len(q) and np.isfinite(q).all()):
        return Estimate(math.nan, math.nan, math.nan)
    likeliest = np.argsort(-q)[:top]
    spread = float(np.var((p - q)[likeliest]))
    # None of the rest is likelier than the last that was given. Where p's share of the rest
    # would need more, that limit is the least that it costs.
    ceiling = q[likeliest[-1]]
    capped = others[others + math.log(_tail_mass(q) / _tail_mass(p)) > ceiling]
    p, q = np.append(p, capped), np.append(q, np.full(len(capped), ceiling))
    p_rest, q_rest = _tail_mass(p), _tail_mass(q)
    bound = max(0.0, float(np.exp(p) @ (p - q)) + p_rest * math.log(p_rest / q_rest))
    within_rest = max(0.0, (entropy + float(np.exp(p) @ p)) / p_rest + math.log(p_rest))
    own = q_rest * (min(within_rest, -math.log(_MIN_PROBABILITY)) - math.log(q_rest))
    return Estimate(bound + p_rest * spread / 2, bound, own - float(np.exp(q) @ q))


def kl_between(p: Mapping[_Token, float], q: Mapping[_Token, float]) -> float:
    """Return KL(p || q) from top-k logprobs. A token that q lacks gets the most it can have."""
    if not all(map(math.isfinite, (*p.values(), *q.values()))):
        return math.nan
    ceiling = min(*q.values(), math.log(_tail_mass(np.array([*q.values()]))))
    ours = np.array([*p.values()])
    theirs = np.array([q.get(token, min(ceiling, logprob)) for token, logprob in p.items()])
    rest = _tail_mass(ours) * math.log(_tail_mass(ours) / max(_tail_mass(theirs), _MIN_PROBABILITY))
    return max(0.0, float(np.exp(ours) @ (ours - theirs)) + rest)


def _tail_mass(logprobs: Floats) -> float:
    """Return the probability of all the tokens that are not listed."""
    return max(_MIN_PROBABILITY, 1 - float(np.exp(logprobs).sum()))
