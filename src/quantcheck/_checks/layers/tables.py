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
    """Return a row for each decoder layer."""
    record = case.of(LayersRecord)
    known = (*case.ranges, *record.own_error, *record.drift)
    routing = {row.layer: row for row in case.of(MoERecord).routing}
    sublayers: dict[int | None, dict[str, float]] = defaultdict(dict)
    for site, error in record.own_error.items():
        if sites.path_of(site):
            sublayers[sites.layer_of(site)][sites.path_of(site)] = error.median
    return [
        report.Layer(
            layer=layer,
            drift=median_of(record.drift.get(str(layer))),
            own_error=median_of(record.own_error.get(str(layer))),
            own_error_limit=case.own_error_limit(str(layer)) if record.own_error else None,
            sublayers=sublayers[layer],
            kl_effect=record.kl_effect.get(layer),
            routing_agreement=routing[layer].agreement if layer in routing else None,
            unreached_experts=routing[layer].unreached if layer in routing else [],
            worst_channels=[
                report.Channel(channel=channel, share=round(share, 5))
                for channel, share in record.worst_channels.get(layer, [])
            ],
            **peaks(case, str(layer)),
        )
        for layer in sorted({layer for layer in map(sites.layer_of, known) if layer is not None})
    ]


def ends(case: Case, attribution: Attribution) -> list[report.End]:
    """Return the rows of the embedding, the final norm and `lm_head`."""
    record = case.of(LayersRecord)
    drift = {
        site: median_of(record.drift.get(site)) for site in (sites.EMBEDDING, sites.FINAL_NORM)
    }
    own = {
        change.site: change.error
        for change in case.of(ProbesRecord).norms
        if change.site not in attribution.rebased
    }
    if case.manifest and (scores := case.of(LogitsRecord).scores):
        drift[sites.LM_HEAD] = float(
            np.median([error for score in scores for error in score.logit_error])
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
    """Return each replayed sequence's own error and drift, by layer and token."""
    record, manifest = case.of(LayersRecord), case.manifest
    if manifest is None or not (record.token_own_error or record.token_drift):
        return []

    def rows(by_layer: dict[int, list[float]], part: slice) -> list[report.Series]:
        return [rounded(by_layer[layer][part]) for layer in sorted(by_layer)]

    tables, start = [], 0
    for replayed, text in zip(manifest.replayed, record.replayed_text, strict=True):
        part, start = slice(start, start + len(text)), start + len(text)
        tables.append(
            report.Replay(
                prompt=manifest.sequences[replayed.sequence].prompt,
                text=text,
                own_error=rows(record.token_own_error, part),
                drift=rows(record.token_drift, part),
            )
        )
    return tables


def traces(case: Case) -> list[report.Replay]:
    """Return the same as `replays` for the worst prompts, with their worst layers and channels."""
    return [
        report.Replay(
            prompt=trace.prompt,
            text=trace.text,
            own_error=list(map(rounded, trace.own_error)),
            drift=list(map(rounded, trace.drift)),
            worst_layers=trace.worst_layers,
            channels=[
                [(channel, round(share, 3)) for channel, share in trace.channels.get(position, [])]
                for position in range(len(trace.text))
            ],
            partings=[
                report.Parting(position=position, layer=layer)
                for position, layer in trace.partings.items()
            ],
        )
        for trace in case.of(LayersRecord).traces
    ]
