"""The report's tables, from the measurements."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from quantcheck._checks.case import Case
from quantcheck._checks.decode.rules import decode_kl
from quantcheck._checks.generation.rules import generations
from quantcheck._checks.probes.attribution import Attribution
from quantcheck._judge import token_tables
from quantcheck._lint.records import NO_FILES
from quantcheck._metrics.statistics import mean, mean_interval
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.images import thumbnail
from quantcheck._recording.manifest import Manifest
from quantcheck._schema import report, sites
from quantcheck._schema.measurements import Deviation, Measurements, Range, TokenScores

_POSITION_EDGES = (16, 64, 256, 1024, 4096, 16_384)


def tables(case: Case, attribution: Attribution) -> dict[str, Any]:
    """By their keys in the report."""
    return {
        "layers": layers(case),
        "ends": ends(case, attribution),
        "tower": tower(case),
        "modules": modules(case, attribution),
        "prompts": prompts(case),
        "tokens": token_tables.tokens(case),
        "replays": token_tables.replays(case),
        "traces": token_tables.traces(case),
    }


def of_one_prompt(measured: Measurements, manifest: Manifest, run: report.Run) -> report.Results:
    """Figures for a view of it, with no verdict drawn from them."""
    case = Case(measured, NO_FILES, EngineFlags(), manifest.prompts, manifest)
    return report.Results(
        command="explore",
        verdict="inconclusive",
        run=run,
        prompts=prompts(case),
        tokens=token_tables.tokens(case),
        traces=token_tables.traces(case),
        generations=generations(measured.answers, manifest.prompts, manifest.answers),
    )


def logits(case: Case) -> report.Logits | None:
    scores = case.measured.scores
    if not scores or case.manifest is None:
        return None

    def pooled(name: str) -> list[float]:
        return [value for score in scores for value in getattr(score, name)]

    kl, (low, high) = pooled("kl"), mean_interval([score.agrees for score in scores])
    sequences = [*case.manifest.sequences, *case.manifest.picture_sequences]
    answered = {sequence.prompt for sequence in sequences if sequence.is_answer}
    answers = [it for score in scores if score.prompt in answered for it in score.kl]
    with np.errstate(invalid="ignore", over="ignore"):
        return report.Logits(
            tokens=len(kl),
            kl_mean=mean(kl),
            kl_interval=mean_interval([score.kl for score in scores]),
            top1_interval=(low, min(high, 1.0)),
            kl_p99=float(np.percentile(kl, 99)),
            kl_max=float(np.max(kl)),
            kl_answers=mean(answers),
            kl_decode=decode_kl(case, mean(kl)),
            kl_floor=case.manifest.kl_floor,
            top1_agreement=mean(pooled("agrees")),
            perplexity_reference=float(np.exp(mean(pooled("nll_reference")))),
            perplexity_quantized=float(np.exp(mean(pooled("nll_quantized")))),
            entropy_reference=mean(pooled("entropy_reference")),
            entropy_quantized=mean(pooled("entropy_quantized")),
            by_kind=_slices(scores, lambda score, _: (0, case.prompts[score.prompt].kind)),
            by_position=_slices(scores, lambda _, position: _position_band(position)),
        )


def layers(case: Case) -> list[report.Layer]:
    measured = case.measured
    known = (*case.ranges, *measured.own_error, *measured.drift)
    routing = {it.layer: it for it in measured.routing}
    sublayers: dict[int | None, dict[str, float]] = defaultdict(dict)
    for site, found in measured.own_error.items():
        if sites.path_of(site):
            sublayers[sites.layer_of(site)][sites.path_of(site)] = found.median
    return [
        report.Layer(
            layer=layer,
            drift=_median(measured.drift.get(str(layer))),
            own_error=_median(measured.own_error.get(str(layer))),
            own_error_limit=case.own_error_limit(str(layer)) if measured.own_error else None,
            sublayers=sublayers[layer],
            kl_effect=measured.kl_effect.get(layer),
            routing_agreement=routing[layer].agreement if layer in routing else None,
            unreached_experts=routing[layer].unreached if layer in routing else [],
            worst_channels=[
                report.Channel(channel=channel, share=round(share, 5))
                for channel, share in measured.worst_channels.get(layer, [])
            ],
            **_peaks(case, str(layer)),
        )
        for layer in sorted({it for it in map(sites.layer_of, known) if it is not None})
    ]


def ends(case: Case, attribution: Attribution) -> list[report.End]:
    measured = case.measured
    drift = {
        site: _median(measured.drift.get(site)) for site in (sites.EMBEDDING, sites.FINAL_NORM)
    }
    own = {
        change.site: change.error
        for change in measured.norms
        if change.site not in attribution.rebased
    }
    if case.manifest and measured.scores:
        drift[sites.LM_HEAD] = float(
            np.median([it for s in measured.scores for it in s.logit_error])
        )
    if sites.LM_HEAD in attribution.scores:
        own[sites.LM_HEAD] = attribution.scores[sites.LM_HEAD].error
        own[sites.EMBEDDING] = case.basis.embedding_error
    return [
        report.End(
            module=case.naming.module(site),
            drift=drift.get(site),
            own_error=own.get(site),
            **_peaks(case, site),
        )
        for site in (sites.EMBEDDING, sites.FINAL_NORM, sites.LM_HEAD)
    ]


def tower(case: Case) -> list[report.End]:
    """In the order that they run. A layer's own output has a range, and so do its parts."""
    measured = case.measured
    return [
        report.End(
            module=case.naming.module(site),
            drift=_median(measured.drift.get(site)),
            own_error=_median(measured.own_error.get(site)),
            **_peaks(case, site),
        )
        for site in case.ranges
        if sites.is_auxiliary(site) and site == sites.group_of(site)
    ]


def modules(case: Case, attribution: Attribution) -> list[report.Module]:
    return [
        report.Module(
            layer=sites.layer_of(site),
            module=case.naming.module(site),
            scheme=str(case.scheme(site)),
            error=score.error,
            expected_error=case.expected_probe_error(site),
            gain=score.gain,
        )
        for site, score in attribution.scores.items()
    ]


def prompts(case: Case) -> list[report.PromptSummary]:
    kl = {score.prompt: score.kl for score in case.measured.scores if case.manifest}
    return [
        report.PromptSummary(
            kind=it.kind,
            text=it.preview,
            tokens=len(kl.get(i, [])),
            kl_mean=mean(kl.get(i, [])),
            digest=it.digest,
            images=list(map(thumbnail, it.images)),
        )
        for i, it in enumerate(case.prompts)
    ]


def _median(deviation: Deviation | None) -> float | None:
    return deviation.median if deviation else None


def _peaks(case: Case, outer: str) -> dict[str, Any]:
    """Over the site and everything in it. The non-finite count is of the site's own output."""

    def peak(ranges: dict[str, Range]) -> float | None:
        return max(
            (it.absmax for s, it in ranges.items() if sites.is_within(s, outer)), default=None
        )

    count = case.ranges[outer].non_finite if outer in case.ranges else 0
    return {
        "absmax": math.inf if count else peak(case.ranges),
        "absmax_reference": peak(case.reference_ranges),
        "non_finite": count,
    }


def _slices(
    scores: list[TokenScores], label: Callable[[TokenScores, int], tuple[int, str]]
) -> list[report.Slice]:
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
