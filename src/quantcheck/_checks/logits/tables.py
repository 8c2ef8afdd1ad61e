"""The report's KL figures: pooled, by prompt and by token."""

import math
from collections.abc import Iterable

import numpy as np

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.logits.slices import p_above_baseline, position_band, slices
from quantcheck._checks.rtn.baseline import token_baselines
from quantcheck._checks.rtn.tables import rtn_table
from quantcheck._checks.tables import rounded
from quantcheck._metrics.statistics import mean, mean_interval
from quantcheck._prompts.images import thumbnail
from quantcheck._schema import report
from quantcheck._schema.measurements import TokenScores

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
    baselines = token_baselines(case, scores)
    rtn = [value for own in baselines or () for value in own]
    with np.errstate(invalid="ignore", over="ignore"):
        median, p99, p999 = np.percentile(kl, [50, 99, 99.9]).tolist()
        return report.Logits(
            tokens=len(kl),
            kl_mean=mean(kl),
            kl_interval=mean_interval([score.kl for score in scores]),
            top1_interval=(low, min(high, 1.0)),
            kl_median=median,
            kl_p99=p99,
            kl_p999=p999,
            confident_flips=_confident_flips(scores),
            kl_rtn=mean(rtn),
            rtn=rtn_table(case, mean(kl), mean(rtn), p_above_baseline(kl, rtn)),
            kl_max=float(np.max(kl)),
            kl_answers=mean(answers),
            kl_floor=case.manifest.kl_floor,
            top1_agreement=mean(pooled("agrees")),
            perplexity_reference=float(np.exp(mean(pooled("nll_reference")))),
            perplexity_quantized=float(np.exp(mean(pooled("nll_quantized")))),
            entropy_reference=mean(pooled("entropy_reference")),
            entropy_quantized=mean(pooled("entropy_quantized")),
            by_kind=slices(
                case, _with_traffic(case), lambda score, _: (0, case.prompts[score.prompt].kind)
            ),
            by_position=slices(case, scores, lambda _, position: position_band(position)),
        )


def prompts(case: Case) -> list[report.PromptSummary]:
    """Return a row for each prompt, with its mean KL."""
    kl = {score.prompt: score.kl for score in _with_traffic(case) if case.manifest}
    return [
        report.PromptSummary(
            kind=prompt.kind,
            text=prompt.preview,
            tokens=len(kl.get(index, [])),
            kl_mean=mean(kl.get(index, [])),
            digest=prompt.digest,
            traffic=prompt.traffic is not None,
            images=list(map(thumbnail, prompt.images)),
        )
        for index, prompt in enumerate(case.prompts)
    ]


def tokens(case: Case) -> list[report.Tokens]:
    """Return each prompt's figures token by token."""
    scores = [score for score in _with_traffic(case) if score.text]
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


def _with_traffic(case: Case) -> list[TokenScores]:
    found = case.of(LogitsRecord)
    return [*found.scores, *found.traffic_scores]


def _worst(series: Iterable[list[float]]) -> set[tuple[int, int]]:
    """The (series, step) of the highest values. One that is not finite is the highest of all."""
    ranked = sorted(
        (-value if math.isfinite(value) else -math.inf, number, step)
        for number, values in enumerate(series)
        for step, value in enumerate(values)
    )
    return {(number, step) for _, number, step in ranked[:MOST_TOKENS_WITH_CHOICES]}


def _confident_flips(scores: list[TokenScores]) -> float:
    """The share of tokens where the reference was confident, and QUANT chose otherwise."""
    return mean(
        [
            likeliest[0] >= thresholds.CONFIDENT and not agrees
            for score in scores
            for likeliest, agrees in zip(score.probabilities_reference, score.agrees, strict=False)
        ]
    )
