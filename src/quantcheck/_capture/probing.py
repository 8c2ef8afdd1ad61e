"""Rows pushed through each loaded projection, by the engine's own loader and kernels.

A projection that reads a norm is probed together with it, and one that reads another projection
is also probed behind it. Smoothing and rotation move factors between such neighbours and leave
their product alone.
"""

import zlib
from collections import deque
from typing import Any

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._capture.anatomy import Anatomy, Projection
from quantcheck._capture.host import Host
from quantcheck._capture.norms import Affine, measure_norm
from quantcheck._capture.wiring import WiringTap
from quantcheck._errors import UnmeasurableError, describe
from quantcheck._metrics.activations import error_and_gain
from quantcheck._metrics.alignment import StreamMap
from quantcheck._metrics.probes import (
    NOISE,
    amplification,
    band_rows,
    probe_rows,
    quietest_band,
    score_answers,
    white_rows,
)
from quantcheck._schema import sites
from quantcheck._schema.measurements import NormChange, PairProbe, Probe, ProjectionFacts


class Prober:
    """Probes one group of sites: a layer, or the final norm with the head."""

    def __init__(self, host: Host, anatomy: Anatomy, group: str) -> None:
        self.host, self.anatomy = host, anatomy
        self._group = group
        self._recent: deque[tuple[Projection, Tensor, list[Tensor]]] = deque(maxlen=4)
        self.norms: dict[str, Affine] = {}
        # site: why the norm can't be called alone, as a gated one can't
        self.uncallable: dict[str, str] = {}
        for site in filter(self.holds, anatomy.norms):
            try:
                self.norms[site] = measure_norm(host, anatomy.norms[site])
            except (TypeError, AttributeError) as error:
                self.uncallable[site] = f"it can't be called alone ({describe(error):.120})"

    def holds(self, site: str) -> bool:
        if self._group == sites.HEAD:
            return site in (sites.HEAD, sites.FINAL_NORM)
        return sites.is_within(site, self._group)

    def answer(self, site: str, rows: Tensor) -> Tensor:
        """One projection's answer [T, N] in float32, on the CPU."""
        inputs = rows.to(self.host.device, self.host.dtype)
        if site == sites.HEAD:
            return self.host.head(inputs).float().cpu()
        projections = self.anatomy.projections
        # vLLM cuts a fused tensor into parts, where a recording by transformers has it whole.
        cut = projections.get(f"{site}[0]")
        owner = cut or next((p for p in projections.values() if site in p.sites), None)
        if owner is None or owner.linear.in_features != rows.shape[1]:
            raise UnmeasurableError(f"QUANT has no projection to match the reference's {site}")
        # Fused parts are asked one after another for the same rows.
        known = (it for asked, rows, it in self._recent if asked is owner and rows.equal(inputs))
        answers = next(known, None)
        if answers is None:
            answers = owner.linear.apply(inputs.clone())
            self._recent.append((owner, inputs, answers))
        return (torch.cat(answers, -1) if cut else answers[owner.sites.index(site)]).float().cpu()

    def spread_over_heads(self, rows: Tensor, width: int) -> Tensor | None:
        """A producer's answer as its reader gets it: grouped attention repeats each value head."""
        if rows.shape[1] == width:
            return rows
        config = self.host.config
        heads = getattr(config, "num_attention_heads", 0)
        size = width // heads if heads and width % heads == 0 else 0
        if not size or width % rows.shape[1] or rows.shape[1] % size:
            return None
        by_head = rows.unflatten(1, (-1, size))
        return by_head.repeat_interleave(width // rows.shape[1], dim=1).flatten(1)


def record_probes(
    prober: Prober, wiring: WiringTap, final_rows: Tensor | None
) -> tuple[list[ProjectionFacts], dict[str, Tensor]]:
    """The reference's side. `final_rows` are last hidden states, given for the head's group."""
    tensors = {f"norm/{site}": norm.stacked() for site, norm in prober.norms.items()}
    facts: list[ProjectionFacts] = []
    for names, norm, real in _probed(prober, wiring, final_rows):
        norm = norm if norm in prober.norms else None
        if f"rows/{norm}" not in tensors:
            seed = torch.Generator().manual_seed(zlib.crc32((norm or names[0]).encode()))
            rows = probe_rows(prober.norms[norm].undo(real) if norm else real, seed)
            tensors[f"rows/{norm or names[0]}"] = rows.bfloat16()
        rows = tensors[f"rows/{norm or names[0]}"]
        inputs = prober.norms[norm](rows) if norm else rows.float()
        crest = real.abs().amax(1) / real.square().mean(1).sqrt().clamp(min=1e-20)
        for site in names:
            if not norm:
                tensors[f"rows/{site}"] = rows.clone()
            tensors[f"answer/{site}"] = prober.answer(site, inputs).to(prober.host.dtype)
            fact = ProjectionFacts(
                site=site,
                in_features=rows.shape[1],
                out_features=tensors[f"answer/{site}"].shape[1],
                norm=norm,
                producer=None,
                input_crest=float(crest.median()),
                probe_rms=float(inputs[NOISE].square().mean().sqrt()),
            )
            facts.append(fact if norm else _with_producer(prober, fact, facts, tensors))
    return facts, tensors


def _probed(
    prober: Prober, wiring: WiringTap, final_rows: Tensor | None
) -> list[tuple[tuple[str, ...], str | None, Tensor]]:
    if final_rows is not None:
        return [((sites.HEAD,), sites.FINAL_NORM, final_rows.float())]
    projections = prober.anatomy.projections
    return [
        (projections[site].sites, norm, wiring.inputs(site))
        for site, norm in wiring.norm_of.items()
        if site in projections and prober.holds(site)
    ]


def _with_producer(
    prober: Prober,
    fact: ProjectionFacts,
    earlier: list[ProjectionFacts],
    tensors: dict[str, Tensor],
) -> ProjectionFacts:
    """Pair a projection with the last sibling before it whose answer fits its input."""
    for sibling in reversed(earlier):
        if sibling.norm is None or sites.parent_of(sibling.site) != sites.parent_of(fact.site):
            continue
        fed = prober.spread_over_heads(tensors[f"answer/{sibling.site}"].float(), fact.in_features)
        if fed is not None:
            # At the size of real inputs, which a static activation scale expects.
            level = fact.probe_rms / fed[NOISE].square().mean().sqrt().clamp(min=1e-20)
            tensors[f"level/{fact.site}"] = level.reshape(1)
            tensors[f"pair/{fact.site}"] = prober.answer(fact.site, fed * level).bfloat16()
            return fact.model_copy(update={"producer": sibling.site})
    return fact


class ProbeComparison:
    """QUANT's side, against the tensors that `record_probes` made."""

    def __init__(self, prober: Prober, recorded: dict[str, Tensor], basis: StreamMap) -> None:
        self._prober, self._recorded, self._basis = prober, recorded, basis
        self._answers: dict[str, Tensor] = {}
        self._probed: dict[str, ProjectionFacts] = {}

    def norm_changes(self) -> list[NormChange]:
        return [
            self._norm_change(site)
            for site in self._prober.norms
            if f"norm/{site}" in self._recorded
        ]

    def unprobed(self) -> dict[str, str]:
        """Why the group's other norms and projections got no probe."""
        prober = self._prober
        found = [site for it in prober.anatomy.projections.values() for site in it.sites]
        left = [it for it in found if prober.holds(it) and it not in self._probed]
        left = [it for it in left if it.partition("[")[0] not in self._probed]
        left += [site for site in prober.norms if f"norm/{site}" not in self._recorded]
        return dict.fromkeys(left, "the reference's run never called it") | prober.uncallable

    def probe(self, fact: ProjectionFacts) -> Probe:
        inputs, expected = self.rows_and_answer(fact)
        actual = self._answers[fact.site] = self._prober.answer(fact.site, inputs)
        self._probed[fact.site] = fact
        probe = Probe(site=fact.site, score=self._score(actual, expected, fact))
        white = white_rows(inputs)
        probe.amplification, probe.real_amplification = amplification(
            inputs, actual, white, self._prober.answer(fact.site, white)
        )
        if fact.norm and not self._norm_change(fact.norm).error < thresholds.SAME_NORM:
            plain = Affine(*self._recorded[f"norm/{fact.norm}"])(self._normalized(fact.norm))
            probe.without_norm = self._score(self._prober.answer(fact.site, plain), expected, fact)
        if fact.producer:
            probe.pair = self._pair(fact, fact.producer)
            inputs = self._fed(fact, self._answers[fact.producer])
        is_turned = fact.norm is not None and self._basis.rotation is not None
        if is_turned or (probe.pair and probe.pair.cancellation < 0):
            bands = band_rows(inputs)
            answers = self._prober.answer(fact.site, bands)
            probe.quiet_band = quietest_band(bands, answers, expected)
        return probe

    def rows_and_answer(self, fact: ProjectionFacts) -> tuple[Tensor, Tensor]:
        """The rows to give QUANT's projection, and what it should answer, in QUANT's basis."""
        answer = self._recorded[f"answer/{fact.site}"].float()
        if fact.norm is None:
            return self._recorded[f"rows/{fact.site}"].float(), self._written(answer)
        return self.through_norm(fact.norm), answer

    def written(self, facts: list[ProjectionFacts]) -> list[tuple[Tensor, Tensor]]:
        """For each projection that writes to the stream: the reference's answers, and QUANT's."""
        found, by_site = [], {fact.site: fact for fact in facts}
        for fact in facts:
            if fact.norm is None and fact.out_features == self._prober.anatomy.width:
                rows, kind = self.rows_and_answer(fact)[0], "answer"
                if fact.producer:
                    given = self.rows_and_answer(by_site[fact.producer])[0]
                    rows, kind = self._fed(fact, self._prober.answer(fact.producer, given)), "pair"
                expected = self._recorded[f"{kind}/{fact.site}"].float()
                found.append((expected[NOISE], self._prober.answer(fact.site, rows)[NOISE]))
        return found

    def through_norm(self, norm: str) -> Tensor:
        if norm not in self._prober.norms:
            raise UnmeasurableError(f"QUANT has no norm to match the reference's {norm}")
        return self._prober.norms[norm](self._normalized(norm))

    def _normalized(self, norm: str) -> Tensor:
        rows = self._recorded[f"rows/{norm}"].float()
        return self._basis.turn(rows) if rows.shape[1] == self._prober.anatomy.width else rows

    def _written(self, answer: Tensor) -> Tensor:
        return self._basis(answer) if answer.shape[1] == self._prober.anatomy.width else answer

    def _norm_change(self, site: str) -> NormChange:
        actual, expected = self._prober.norms[site].stacked(), self._recorded[f"norm/{site}"]
        error, gain = error_and_gain(actual, expected)
        return NormChange(site=site, error=error, gain=gain)

    def _fed(self, fact: ProjectionFacts, produced: Tensor) -> Tensor:
        fed: Any = self._prober.spread_over_heads(produced.float(), fact.in_features)
        return self._recorded[f"level/{fact.site}"].mul(fed)

    def _pair(self, fact: ProjectionFacts, producer: str) -> PairProbe:
        def behind(produced: Tensor) -> Tensor:
            return self._prober.answer(fact.site, self._fed(fact, produced))

        expected = self._written(self._recorded[f"pair/{fact.site}"].float())
        produced, intended = self._answers[producer], self._recorded[f"answer/{producer}"].float()
        chained = behind(produced)
        own = (behind(intended) - expected)[NOISE].flatten()
        # The producer's error goes through on its own. As `chained` minus the answer above, it
        # would share that answer's activation rounding, which would look like cancellation.
        passed_on = behind(produced - intended)
        inherited = (passed_on - passed_on[0].nan_to_num(0))[NOISE].flatten()
        return PairProbe(
            producer=producer,
            # The pair's rows, and so its bands, are the producer's.
            score=self._score(chained, expected, self._probed[producer]),
            cancellation=float(torch.cosine_similarity(inherited, own, dim=0, eps=1e-20)),
        )

    @staticmethod
    def _score(actual: Tensor, expected: Tensor, fact: ProjectionFacts) -> Any:
        if fact.site == sites.HEAD:
            # Either vocabulary may be padded.
            shared = min(actual.shape[1], expected.shape[1])
            actual, expected = actual[:, :shared], expected[:, :shared]
        if actual.shape != expected.shape:
            raise UnmeasurableError(f"QUANT's {fact.site} has another shape than the reference's")
        return score_answers(actual, expected, fact.in_features)
