"""The report's token-by-token tables, rounded and thinned so that they stay small."""

import math
from collections.abc import Iterable

from quantcheck._checks.case import Case
from quantcheck._schema import report
from quantcheck._schema.measurements import TokenScores

# The models' choices are most of a token's bytes, so only this many tokens keep them: the worst.
MOST_TOKENS_WITH_CHOICES = 20_000


def tokens(case: Case) -> list[report.Tokens]:
    scores = [score for score in case.measured.scores if score.text]
    # With no reference, the model was scored against itself.
    compared = case.manifest is not None
    kept = _worst(score.kl if compared else score.entropy_quantized for score in scores)

    def choices(number: int, score: TokenScores, side: str) -> list[report.Choices]:
        ids, chances = getattr(score, f"choices_{side}"), getattr(score, f"probabilities_{side}")
        spelled = case.measured.spellings
        return [
            [(spelled[it], round(chance, 3)) for it, chance in zip(*row, strict=True)]
            if (number, step) in kept
            else []
            for step, row in enumerate(zip(ids, chances, strict=True))
        ]

    return [
        report.Tokens(
            prompt=score.prompt,
            first_position=score.first_position,
            text=score.text,
            kl=_rounded(score.kl) if compared else [],
            agrees=score.agrees if compared else [],
            entropy_reference=_rounded(score.entropy_reference) if compared else [],
            entropy_quantized=_rounded(score.entropy_quantized),
            choices_reference=choices(number, score, "reference") if compared else [],
            choices_quantized=choices(number, score, "quantized"),
        )
        for number, score in enumerate(scores)
    ]


def replays(case: Case) -> list[report.Replay]:
    measured, manifest = case.measured, case.manifest
    if manifest is None or not (measured.token_own_error or measured.token_drift):
        return []

    def rows(by_layer: dict[int, list[float]], part: slice) -> list[report.Series]:
        return [_rounded(by_layer[layer][part]) for layer in sorted(by_layer)]

    found, start = [], 0
    for replayed, text in zip(manifest.replayed, measured.replayed_text, strict=True):
        part, start = slice(start, start + len(text)), start + len(text)
        found.append(
            report.Replay(
                prompt=manifest.sequences[replayed.sequence].prompt,
                text=text,
                own_error=rows(measured.token_own_error, part),
                drift=rows(measured.token_drift, part),
            )
        )
    return found


def traces(case: Case) -> list[report.Replay]:
    return [
        report.Replay(
            prompt=it.prompt,
            text=it.text,
            own_error=list(map(_rounded, it.own_error)),
            drift=list(map(_rounded, it.drift)),
            worst_layers=it.worst_layers,
            channels=[
                [(channel, round(share, 3)) for channel, share in it.channels.get(position, [])]
                for position in range(len(it.text))
            ],
            partings=[report.Parting(position=at, layer=n) for at, n in it.partings.items()],
        )
        for it in case.measured.traces
    ]


def _worst(series: Iterable[list[float]]) -> set[tuple[int, int]]:
    """The (series, step) of the highest values. One that is not finite is the highest of all."""
    ranked = sorted(
        (-value if math.isfinite(value) else -math.inf, number, step)
        for number, values in enumerate(series)
        for step, value in enumerate(values)
    )
    return {(number, step) for _, number, step in ranked[:MOST_TOKENS_WITH_CHOICES]}


def _rounded(values: list[float]) -> report.Series:
    return [float(f"{value:.3g}") for value in values]
