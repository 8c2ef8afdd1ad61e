"""Recall of the passphrases, and the position from which a long text's KL is higher."""

import itertools
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from quantcheck import _thresholds as thresholds
from quantcheck._prompts.passphrases import PASSPHRASES
from quantcheck._schema.measurements import TokenScores
from quantcheck._schema.report import Recall

# What a KL that is not finite counts as.
_WORST_KL = 1e3


class Jump(NamedTuple):
    """A lasting rise in KL: the index of its first token, and the typical KL on either side."""

    start: int
    before: float
    after: float


def recalls(score: TokenScores, *, has_reference: bool) -> list[Recall]:
    """Return each model's recall of every passphrase that is repeated in the scored text."""
    text, ends = "".join(score.text), list(itertools.accumulate(map(len, score.text)))
    found = []
    for phrase in PASSPHRASES:
        if text.count(str(phrase)) > 1:
            start = text.rindex(str(phrase)) + len(phrase.cue)
            first = bisect_right(ends, start)
            tokens = slice(first, bisect_left(ends, start + 1 + len(phrase.rest)) + 1)
            reference, quantized = (
                _is_recalled(sum(nll[tokens]) / len(phrase.rest.split()))
                for nll in (score.nll_reference, score.nll_quantized)
            )
            found.append(
                Recall(
                    position=score.first_position + first,
                    reference=reference if has_reference else None,
                    quantized=quantized,
                )
            )
    return found


def jump_in(kl: list[float]) -> Jump | None:
    """Find where KL rises severalfold and stays there, by the best split of its blocks' logs."""
    size, least = thresholds.JUMP_BLOCK_TOKENS, thresholds.LEAST_JUMP_BLOCKS
    if (count := len(kl) // size) < 2 * least:
        return None
    values = np.nan_to_num(kl[: count * size], nan=_WORST_KL, posinf=_WORST_KL).clip(0, _WORST_KL)
    logs = np.log(values.reshape(count, size).mean(1) + thresholds.KL_NOISE)
    splits = np.arange(least, count - least + 1)
    sums = np.cumsum(logs)[splits - 1]
    rises = (logs.sum() - sums) / (count - splits) - sums / splits
    split = int(splits[np.argmax(rises * np.sqrt(splits * (count - splits)))])
    before, after = (float(np.exp(np.median(part))) for part in (logs[:split], logs[split:]))
    if after < max(thresholds.JUMP_RATIO * before, thresholds.LEAST_JUMP_KL):
        return None
    return Jump(split * size, before - thresholds.KL_NOISE, after - thresholds.KL_NOISE)


def _is_recalled(nats_per_word: float) -> bool | None:
    recalled, lost = thresholds.RECALL_NATS
    if nats_per_word <= recalled:
        return True
    return None if nats_per_word < lost else False
