"""The report's tables of error by layer, and by layer and token."""

from collections import defaultdict

import numpy as np

from quantcheck._checks.case import Case
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.moe.records import MoERecord
from quantcheck._checks.probes.attribution import Attribution
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.tables import median_of, peaks, rounded
from quantcheck._schema import report, sites


def layers(case: Case) -> list[report.Layer]:
    measured = case.measured
    known = (*case.ranges, *measured.of(LayersRecord).own_error, *measured.of(LayersRecord).drift)
    routing = {it.layer: it for it in measured.of(MoERecord).routing}
    sublayers: dict[int | None, dict[str, float]] = defaultdict(dict)
    for site, found in measured.of(LayersRecord).own_error.items():
        if sites.path_of(site):
            sublayers[sites.layer_of(site)][sites.path_of(site)] = found.median
    return [
        report.Layer(
            layer=layer,
            drift=median_of(measured.of(LayersRecord).drift.get(str(layer))),
            own_error=median_of(measured.of(LayersRecord).own_error.get(str(layer))),
            own_error_limit=case.own_error_limit(str(layer))
            if measured.of(LayersRecord).own_error
            else None,
            sublayers=sublayers[layer],
            kl_effect=measured.of(LayersRecord).kl_effect.get(layer),
            routing_agreement=routing[layer].agreement if layer in routing else None,
            unreached_experts=routing[layer].unreached if layer in routing else [],
            worst_channels=[
                report.Channel(channel=channel, share=round(share, 5))
                for channel, share in measured.of(LayersRecord).worst_channels.get(layer, [])
            ],
            **peaks(case, str(layer)),
        )
        for layer in sorted({it for it in map(sites.layer_of, known) if it is not None})
    ]


def ends(case: Case, attribution: Attribution) -> list[report.End]:
    measured = case.measured
    drift = {
        site: median_of(measured.of(LayersRecord).drift.get(site))
        for site in (sites.EMBEDDING, sites.FINAL_NORM)
    }
    own = {
        change.site: change.error
        for change in measured.of(ProbesRecord).norms
        if change.site not in attribution.rebased
    }
    if case.manifest and measured.of(LogitsRecord).scores:
        drift[sites.LM_HEAD] = float(
            np.median([it for s in measured.of(LogitsRecord).scores for it in s.logit_error])
        )
    if sites.LM_HEAD in attribution.scores:
        own[sites.LM_HEAD] = attribution.scores[sites.LM_HEAD].error
        own[sites.EMBEDDING] = case.basis.embedding_error
    return [
        report.End(
            module=case.naming.module(site),
            drift=drift.get(site),
            own_error=own.get(site),
            **peaks(case, site),
        )
        for site in (sites.EMBEDDING, sites.FINAL_NORM, sites.LM_HEAD)
    ]


def replays(case: Case) -> list[report.Replay]:
    measured, manifest = case.measured, case.manifest
    if manifest is None or not (
        measured.of(LayersRecord).token_own_error or measured.of(LayersRecord).token_drift
    ):
        return []

    def rows(by_layer: dict[int, list[float]], part: slice) -> list[report.Series]:
        return [rounded(by_layer[layer][part]) for layer in sorted(by_layer)]

    found, start = [], 0
    for replayed, text in zip(
        manifest.replayed, measured.of(LayersRecord).replayed_text, strict=True
    ):
        part, start = slice(start, start + len(text)), start + len(text)
        found.append(
            report.Replay(
                prompt=manifest.sequences[replayed.sequence].prompt,
                text=text,
                own_error=rows(measured.of(LayersRecord).token_own_error, part),
                drift=rows(measured.of(LayersRecord).token_drift, part),
            )
        )
    return found


def traces(case: Case) -> list[report.Replay]:
    return [
        report.Replay(
            prompt=it.prompt,
            text=it.text,
            own_error=list(map(rounded, it.own_error)),
            drift=list(map(rounded, it.drift)),
            worst_layers=it.worst_layers,
            channels=[
                [(channel, round(share, 3)) for channel, share in it.channels.get(position, [])]
                for position in range(len(it.text))
            ],
            partings=[report.Parting(position=at, layer=n) for at, n in it.partings.items()],
        )
        for it in case.of(LayersRecord).traces
    ]
