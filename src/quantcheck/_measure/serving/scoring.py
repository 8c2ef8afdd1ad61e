"""The server's top tokens against the reference's whole distribution."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantcheck._engines.server.logprobs import Step
from quantcheck._measure.serving.recorded import Rows, logprobs
from quantcheck._measure.serving.vocabulary import Vocabulary
from quantcheck._measure.spelling import spell
from quantcheck._metrics.truncated import estimate
from quantcheck._recording.manifest import Manifest, Sequence
from quantcheck._schema.measurements import TokenScores
from quantcheck._schema.served import Served

_CHOICES = 3


@dataclass(frozen=True, slots=True)
class Observed:
    """A sequence's first scored positions: the reference's states, and what the server said."""

    sequence: Sequence
    hidden: Rows
    steps: list[Step]
    # The server chose these tokens, so they say nothing fair about either side's perplexity.
    is_its_own: bool


def score(
    observed: list[Observed], folder: Path, manifest: Manifest, words: Vocabulary, into: Served
) -> None:
    hidden = np.concatenate([it.hidden[: len(it.steps)] for it in observed])
    rows, bounds, sequences = logprobs(folder, hidden, manifest.head_finish), [], []
    for it in observed:
        start = it.sequence.first_scored
        sequences.append(
            it.sequence.model_copy(
                update={"token_ids": it.sequence.token_ids[: start + len(it.steps)]}
            )
        )
        positions = zip(it.steps, it.sequence.token_ids[start:], rows, strict=False)
        found = [
            _position(*each, words, it.is_its_own, into.server.top_tokens) for each in positions
        ]
        columns = {name: [position[name] for position in found] for name in found[0]}
        bounds += columns.pop("lower_bound")
        where = {"prompt": it.sequence.prompt, "first_position": start, "logit_error": []}
        into.scores.append(TokenScores.model_validate(columns | where))
    into.kl_lower_bound = float(np.mean(bounds))
    into.spellings = spell(words, sequences, into.scores)


def _position(
    step: Step, target: int, reference: Rows, words: Vocabulary, is_its_own: bool, most: int
) -> dict[str, Any]:
    pairs = ((words.id_of(token), value) for token, value in step.top.items())
    top = {it: value for it, value in pairs if it is not None and 0 <= it < len(reference)}
    chances = np.exp(reference)
    entropy, likeliest = -float(chances @ np.maximum(reference, -1e30)), []
    for _ in range(min(_CHOICES, len(reference))):
        likeliest.append(int(chances.argmax()))
        chances[likeliest[-1]] = -1
    # One that could not be told by its text may be any of these.
    others = [it for it in likeliest if it not in top and len(top) == len(step.top)]
    found = estimate(
        np.maximum(reference[list(top)], -1e4).astype(np.float64),
        np.array(list(top.values())),
        reference[others].astype(np.float64),
        entropy,
        most,
    )
    choices = sorted(top, key=lambda it: (-top[it], it))[:_CHOICES]
    # On text that the reference would write, these are what the two would come to.
    surprisals = entropy, entropy + found.kl
    if not is_its_own and target in top:
        surprisals = -float(reference[target]), -top[target]
    return {
        "kl": found.kl,
        "lower_bound": found.lower_bound,
        "agrees": choices[:1] == likeliest[:1] and not math.isnan(found.kl),
        "nll_reference": surprisals[0],
        "nll_quantized": surprisals[1],
        "entropy_reference": entropy,
        "entropy_quantized": found.entropy,
        "choices_reference": likeliest,
        "choices_quantized": choices,
        "probabilities_reference": np.exp(reference[likeliest]).tolist(),
        "probabilities_quantized": [math.exp(top[it]) for it in choices],
    }
