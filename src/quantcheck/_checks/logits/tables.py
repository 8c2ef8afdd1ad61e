"""The report's KL figures: pooled, by prompt and by token."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.tables import rounded
from quantcheck._metrics.statistics import mean, mean_interval
from quantcheck._prompts.images import thumbnail
from quantcheck._schema import report
from quantcheck._schema.measurements import TokenScores

_POSITION_EDGES = (16, 64, 256, 1024, 4096, 16_384)
# The top-k tokens are most of a token's bytes, so only this many tokens keep them: the worst.
MOST_TOKENS_WITH_CHOICES = 20_000


@once_per_case
def pooled_logits(case: Case) -> report.Logits | None:
    """Return KL, top-1 agreement and perplexity over all scored tokens, if there is a reference."""
    scores = case.of(LogitsRecord).scores
    if not scores or case.manifest is None:
        return None

    def pooled(name: str) -> list[float]:
        return [value for score in scores for value in getattr(score, name)]

    kl, (low, high) = pooled("kl"), mean_interval([score.agrees for score in scores])
    sequences = [*case.manifest.sequences, *case.manifest.picture_sequences]
    answered = {sequence.prompt for sequence in sequences if sequence.is_answer}
    answers = [value for score in scores if score.prompt in answered for value in score.kl]
    with np.errstate(invalid="ignore", over="ignore"):
        return report.Logits(
            tokens=len(kl),
            kl_mean=mean(kl),
            kl_interval=mean_interval([score.kl for score in scores]),
            top1_interval=(low, min(high, 1.0)),
            kl_p99=float(np.percentile(kl, 99)),
            kl_max=float(np.max(kl)),
            kl_answers=mean(answers),
            kl_floor=case.manifest.kl_floor,
            top1_agreement=mean(pooled("agrees")),
            perplexity_reference=float(np.exp(mean(pooled("nll_reference")))),
            perplexity_quantized=float(np.exp(mean(pooled("nll_quantized")))),
            entropy_reference=mean(pooled("entropy_reference")),
            entropy_quantized=mean(pooled("entropy_quantized")),
            by_kind=_slices(scores, lambda score, _: (0, case.prompts[score.prompt].kind)),
            by_position=_slices(scores, lambda _, position: _position_band(position)),
        )


def prompts(case: Case) -> list[report.PromptSummary]:
    """Return a row for each prompt, with its mean KL."""
    kl = {score.prompt: score.kl for score in case.of(LogitsRecord).scores if case.manifest}
    return [
        report.PromptSummary(
            kind=prompt.kind,
            text=prompt.preview,
            tokens=len(kl.get(index, [])),
            kl_mean=mean(kl.get(index, [])),
            digest=prompt.digest,
            images=list(map(thumbnail, prompt.images)),
        )
        for index, prompt in enumerate(case.prompts)
    ]


def tokens(case: Case) -> list[report.Tokens]:
    """Return each prompt's figures token by token."""
    scores = [score for score in case.of(LogitsRecord).scores if score.text]
    # With no reference, the model was scored against itself.
    compared = case.manifest is not None
    kept = _worst(score.kl if compared else score.entropy_quantized for score in scores)

    def choices(number: int, score: TokenScores, side: str) -> list[report.Choices]:
        ids, probabilities = (
            getattr(score, f"choices_{side}"),
            getattr(score, f"probabilities_{side}"),
        )
        token_texts = case.of(LogitsRecord).spellings
        return [
            [
                (token_texts[token_id], round(probability, 3))
                for token_id, probability in zip(*row, strict=True)
            ]
            if (number, step) in kept
            else []
            for step, row in enumerate(zip(ids, probabilities, strict=True))
        ]

    return [
        report.Tokens(
            prompt=score.prompt,
            first_position=score.first_position,
            text=score.text,
            kl=rounded(score.kl) if compared else [],
            agrees=score.agrees if compared else [],
            entropy_reference=rounded(score.entropy_reference) if compared else [],
            entropy_quantized=rounded(score.entropy_quantized),
            choices_reference=choices(number, score, "reference") if compared else [],
            choices_quantized=choices(number, score, "quantized"),
        )
        for number, score in enumerate(scores)
    ]


def _worst(series: Iterable[list[float]]) -> set[tuple[int, int]]:
    """The (series, step) of the highest values. One that is not finite is the highest of all."""
    ranked = sorted(
        (-value if math.isfinite(value) else -math.inf, number, step)
        for number, values in enumerate(series)
        for step, value in enumerate(values)
    )
    return {(number, step) for _, number, step in ranked[:MOST_TOKENS_WITH_CHOICES]}


def _slices(
    scores: list[TokenScores], label: Callable[[TokenScores, int], tuple[int, str]]
) -> list[report.Slice]:
    """Return mean KL for each group of tokens. `label` gives a token's sort key and group name."""
    groups = defaultdict(list)
    for score in scores:
        for position, kl in enumerate(score.kl, start=score.first_position):
            groups[label(score, position)].append(kl)
    return [
        report.Slice(name=name, tokens=len(kl), kl_mean=mean(kl))
        for (_, name), kl in sorted(groups.items())
    ]


def _position_band(position: int) -> tuple[int, str]:
    low = max((edge for edge in _POSITION_EDGES if edge <= position), default=0)
    high = min((edge for edge in _POSITION_EDGES if edge > position), default=None)
    return low, f"{low}-{high - 1}" if high else f"{low}+"
