"""The server's top tokens against the reference's whole distribution."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantcheck._checks.detokenizer import detokenize_scores
from quantcheck._checks.serving.measure.recorded import Rows, logprobs
from quantcheck._checks.serving.measure.vocabulary import Vocabulary
from quantcheck._checks.serving.metrics import Estimate, estimate
from quantcheck._engines.openai.logprobs import Step
from quantcheck._recording.manifest import Manifest, Sequence
from quantcheck._schema.measurements import TokenScores
from quantcheck._schema.served import Served

_TOP_K = 3


@dataclass(frozen=True, slots=True)
class Observed:
    """A sequence's first scored positions: the reference's states, and what the server said."""

    sequence: Sequence
    hidden: Rows
    steps: list[Step]
    # The server chose these tokens, so they say nothing fair about either side's perplexity.
    is_generated: bool


class Position(NamedTuple):
    """The reference's distribution at one position."""

    logprobs: Rows
    entropy: float
    likeliest: list[int]
    # The ids just before it.
    before: list[int]


def positions(sequence: Sequence, count: int, rows: Iterator[Rows]) -> Iterator[Position]:
    """Yield a sequence's first `count` scored positions, from the next `rows` of logprobs."""
    start = sequence.first_scored
    for index, row in zip(range(start, start + count), rows, strict=False):
        probabilities = np.exp(row)
        entropy, likeliest = -float(probabilities @ np.maximum(row, -1e30)), []
        for _ in range(min(_TOP_K, len(row))):
            likeliest.append(int(probabilities.argmax()))
            probabilities[likeliest[-1]] = -1
        yield Position(row, entropy, likeliest, sequence.token_ids[max(0, index - 4) : index])


def score(
    observed: list[Observed], folder: Path, manifest: Manifest, vocabulary: Vocabulary, into: Served
) -> None:
    """Estimate KL at each observed position, and store the scores in `into`."""
    hidden = np.concatenate(
        [observation.hidden[: len(observation.steps)] for observation in observed]
    )
    rows, bounds, sequences = logprobs(folder, hidden, manifest.head_finish), [], []
    for observation in observed:
        sequence, count = observation.sequence, len(observation.steps)
        start = sequence.first_scored
        scored = sequence.token_ids[: start + count]
        sequences.append(sequence.model_copy(update={"token_ids": scored}))
        found = [
            _figures(step, position, vocabulary, observation.is_generated)
            for step, position in zip(
                observation.steps, positions(sequence, count, rows), strict=True
            )
        ]
        columns = {name: [figures[name] for figures in found] for name in found[0]}
        is_traffic, lowest = manifest.prompts[sequence.prompt].traffic, columns.pop("lower_bound")
        bounds += [] if is_traffic else lowest
        where = {"prompt": sequence.prompt, "first_position": start, "logit_error": []}
        scores = into.traffic_scores if is_traffic else into.scores
        scores.append(TokenScores.model_validate(columns | where))
    into.kl_lower_bound = float(np.mean(bounds))
    into.spellings = detokenize_scores(vocabulary, sequences, [*into.scores, *into.traffic_scores])


def estimate_at(
    step: Step, position: Position, vocabulary: Vocabulary
) -> tuple[Estimate, dict[int, float]]:
    """KL from the reference to the server, and the server's logprobs by id."""
    reference = position.logprobs
    top, doubtful = _by_id(step, position, vocabulary)
    ours = np.maximum(reference[list(top)], -1e4).astype(np.float64)
    theirs = np.array(list(top.values()))
    if step.is_from_logits and top:
        # Logits don't say how much the listed tokens hold together, so the reference says it.
        theirs += np.logaddexp.reduce(ours) - np.logaddexp.reduce(theirs)
        top = dict(zip(top, theirs.tolist(), strict=True))
    others = [
        token_id
        for token_id in position.likeliest
        if doubtful is not None and token_id not in top and token_id not in doubtful
    ]
    # The position's own token is given even where it is not among the likeliest.
    is_extra = len(top) > 1 and step.logprob == min(step.top.values())
    most = min(step.listed, len(top) - is_extra)
    rest = reference[others].astype(np.float64)
    return estimate(ours, theirs, rest, position.entropy, most), top


def candidate_logprobs(
    step: Step, before: list[int], vocabulary: Vocabulary
) -> list[tuple[list[int], float]]:
    """Return each of a step's top tokens as (the ids that it may be, its logprob)."""
    return [(vocabulary.candidates(token, before), logprob) for token, logprob in step.top.items()]


def _by_id(
    step: Step, position: Position, vocabulary: Vocabulary
) -> tuple[dict[int, float], set[int] | None]:
    """The server's logprobs by id, and the ids that may be listed under another's spelling.

    Of tokens that are spelled alike, the one whose logprob in the reference is nearest is taken.
    The set is None if a spelling is unknown, since that may be any token's.
    """
    reference, top, is_known = position.logprobs, dict[int, float](), True
    doubtful = set(
        vocabulary.candidates(
            step.token if step.spelling is None else step.spelling, position.before
        )
    )
    listed = candidate_logprobs(step, position.before, vocabulary)
    for candidates, value in sorted(listed, key=lambda pair: len(pair[0])):
        is_known &= bool(candidates)
        if free := [
            token_id
            for token_id in candidates
            if token_id not in top and 0 <= token_id < len(reference)
        ]:
            doubtful.update(free)
            top[free[int(np.abs(reference[free] - value).argmin())]] = value
    return top, doubtful if is_known else None


def _figures(
    step: Step, position: Position, vocabulary: Vocabulary, is_generated: bool
) -> dict[str, Any]:
    """Return one position's entry for each column of `TokenScores`, and KL's lower bound."""
    found, top = estimate_at(step, position, vocabulary)
    reference, entropy, likeliest, _ = position
    choices = sorted(top, key=lambda token_id: (-top[token_id], token_id))[:_TOP_K]
    # On text that the reference would write, these are what the two would come to.
    surprisals = entropy, entropy + found.kl
    if not is_generated and isinstance(step.token, int) and step.token in top:
        surprisals = -float(reference[step.token]), -top[step.token]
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
        "probabilities_quantized": [math.exp(top[token_id]) for token_id in choices],
    }
