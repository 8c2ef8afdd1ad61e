"""Rows pushed through each loaded projection, by the engine's own loader and kernels.

A projection that reads a norm is probed together with it, and one that reads another projection
is also probed behind it. Smoothing and rotation move factors between such neighbours and leave
their product alone.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checks.probes.metrics import (
    NOISE,
    BandOutputs,
    amplification,
    band_rows,
    quietest_band,
    score_answers,
    white_rows,
)
from quantcheck._checks.probes.probe_store import StoredProbes
from quantcheck._checks.probes.prober import Prober
from quantcheck._checks.probes.records import NormChange, PairProbe, Probe
from quantcheck._errors import UnmeasurableError
from quantcheck._metrics.activations import error_and_gain
from quantcheck._metrics.alignment import ResidualMap
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProbeScore, ProjectionFacts


def band_outputs(fact: ProjectionFacts, rotation: Tensor | None) -> BandOutputs:
    """`rotation` is the stream's, and so turns the answers of those that write to it."""
    writes = fact.norm is None and not sites.block_of(sites.group_of(fact.site))
    is_rotated = writes and rotation is not None and len(rotation) == fact.out_features
    return BandOutputs(fact.band_stride, rotation if is_rotated else None)


class ProbeComparison:
    """QUANT's side, against the tensors that `record_probes` made. It works on the device."""

    def __init__(self, prober: Prober, recorded: dict[str, Tensor], basis: ResidualMap) -> None:
        self._prober, self._recorded = prober, StoredProbes(recorded, prober.adapter.device)
        self._basis = basis.on(prober.adapter.device)
        self._answers: dict[str, Tensor] = {}
        self._probed: dict[str, ProjectionFacts] = {}
        self._unpaired: dict[str, str] = {}

    def probes(self, facts: list[ProjectionFacts]) -> list[Probe]:
        """One that can't be paired with the reference's costs no other its probe."""
        self._set_padding_aside(facts)
        found = []
        for fact in facts:
            try:
                found.append(self._probe(fact))
                self._probed[fact.site] = fact
            except UnmeasurableError as error:
                self._unpaired[fact.site] = str(error)
        return found

    def norm_changes(self) -> list[NormChange]:
        return [self._norm_change(site) for site in self._prober.norms if self._has_like(site)]

    def unprobed(self) -> dict[str, str]:
        """Why the group's other norms and projections got no probe."""
        prober = self._prober
        found = [site for it in prober.structure.projections.values() for site in it.sites]
        left = [it for it in found if prober.holds(it) and it not in self._probed]
        left = [it for it in left if it.partition("[")[0] not in self._probed]
        left += [site for site in prober.norms if not self._has_like(site)]
        return (
            dict.fromkeys(left, "the recording has no like of it")
            | prober.uncallable
            | self._unpaired
        )

    def _probe(self, fact: ProjectionFacts) -> Probe:
        inputs, expected = self.inputs_and_outputs(fact)
        actual = self._answers[fact.site] = self._prober.answer(fact.site, inputs)
        probe = Probe(site=fact.site, score=self._score(actual, expected, fact))
        white = white_rows(inputs)
        probe.amplification, probe.real_amplification = amplification(
            inputs, actual, white, self._prober.answer(fact.site, white)
        )
        if fact.norm and not self._norm_change(fact.norm).error < thresholds.SAME_NORM:
            plain = self._recorded.norm(fact.norm)(self._normalized(fact.norm))
            probe.without_norm = self._score(self._prober.answer(fact.site, plain), expected, fact)
        if fact.producer in self._probed and fact.producer:
            probe.pair = self._pair(fact, fact.producer)
            inputs = self._fed(fact, self._answers[fact.producer])
        is_rotated = fact.norm is not None and self._basis.rotation is not None
        if is_rotated or (probe.pair and probe.pair.cancellation < 0):
            bands = band_rows(inputs)
            answers = self._prober.answer(fact.site, bands)
            probe.quiet_band = quietest_band(bands, answers, expected)
        return probe

    def inputs_and_outputs(self, fact: ProjectionFacts) -> tuple[Tensor, Tensor]:
        """The rows to give QUANT's projection, and what it should answer, in QUANT's basis."""
        answer = self._recorded.answers("answer", fact)
        if fact.norm is None:
            return self._recorded.rows(fact.site), self._written(answer)
        return self.through_norm(fact.norm), answer

    def residual_writes(self, facts: list[ProjectionFacts]) -> list[tuple[Tensor, Tensor]]:
        """For each projection that writes to the stream: the reference's answers, and QUANT's."""
        self._set_padding_aside(facts)
        found, by_site = [], {fact.site: fact for fact in facts}
        for fact in facts:
            if fact.norm is None and fact.out_features == self._prober.structure.hidden_size:
                rows, kind = self.inputs_and_outputs(fact)[0], "answer"
                if fact.producer:
                    given = self.inputs_and_outputs(by_site[fact.producer])[0]
                    rows, kind = self._fed(fact, self._prober.answer(fact.producer, given)), "pair"
                expected = self._recorded.answers(kind, fact)
                actual = self._prober.answer(fact.site, rows)
                found.append((expected[NOISE].cpu(), actual[NOISE].cpu()))
        return found

    def through_norm(self, norm: str) -> Tensor:
        own, rows = self._prober.norms.get(norm), self._normalized(norm)
        if own is None or rows.shape[1] != len(own.gain):
            raise UnmeasurableError(f"QUANT has no norm to match the reference's {norm}")
        return own(rows)

    def _set_padding_aside(self, facts: list[ProjectionFacts]) -> None:
        """Publishers add channels that give nothing, so that more ranks divide a block."""
        projections = self._prober.structure.projections
        for fact in facts:
            reader = projections.get(fact.site)
            if fact.producer and reader and reader.linear.in_features > fact.in_features:
                producer = next(it for it in facts if it.site == fact.producer)
                with suppress(UnmeasurableError):
                    rows = self.inputs_and_outputs(producer)[0]
                    used = self._prober.answer(producer.site, rows)[NOISE].any(0)
                    if used.sum() == fact.in_features and len(used) == reader.linear.in_features:
                        self._prober.in_use[sites.parent_of(fact.site)] = used

    def _has_like(self, norm: str) -> bool:
        return self._recorded.norm_width(norm) == len(self._prober.norms[norm].gain)

    def _normalized(self, norm: str) -> Tensor:
        rows = self._recorded.rows(norm)
        return (
            self._basis.turn(rows) if rows.shape[1] == self._prober.structure.hidden_size else rows
        )

    def _written(self, answer: Tensor) -> Tensor:
        return (
            self._basis(answer) if answer.shape[1] == self._prober.structure.hidden_size else answer
        )

    def _norm_change(self, site: str) -> NormChange:
        actual, expected = self._prober.norms[site], self._recorded.norm(site)
        error, gain = error_and_gain(actual.stacked(), expected.stacked())
        return NormChange(site=site, error=error, gain=gain)

    def _fed(self, fact: ProjectionFacts, produced: Tensor) -> Tensor:
        fed: Any = self._prober.spread_over_heads(produced.float(), fact.in_features)
        return self._recorded.level(fact).mul(fed)

    def _pair(self, fact: ProjectionFacts, producer: str) -> PairProbe:
        def behind(produced: Tensor) -> Tensor:
            return self._prober.answer(fact.site, self._fed(fact, produced))

        expected = self._written(self._recorded.answers("pair", fact))
        produced, first = self._answers[producer], self._probed[producer]
        chained = behind(produced)
        intended = self._recorded.answers("answer", first)[: NOISE.stop]
        own = (behind(intended)[NOISE] - expected[NOISE]).flatten()
        # The producer's error goes through on its own. As `chained` minus the answer above, it
        # would share that answer's activation rounding, which would look like cancellation.
        passed_on = behind(produced[: NOISE.stop] - intended)
        inherited = (passed_on - passed_on[0].nan_to_num(0))[NOISE].flatten()
        return PairProbe(
            producer=producer,
            # The pair's rows, and so its bands, are the producer's.
            score=self._score(chained, expected, fact, first.in_features),
            cancellation=float(torch.cosine_similarity(inherited, own, dim=0, eps=1e-20)),
        )

    def _score(
        self, actual: Tensor, expected: Tensor, fact: ProjectionFacts, inputs: int | None = None
    ) -> ProbeScore:
        if fact.site == sites.LM_HEAD:
            # Either vocabulary may be padded.
            shared = min(actual.shape[1], expected.shape[1])
            actual, expected = actual[:, :shared], expected[:, :shared]
        if actual.shape != expected.shape:
            raise UnmeasurableError(f"QUANT's {fact.site} has another shape than the reference's")
        known = band_outputs(fact, self._basis.rotation)
        return score_answers(actual, expected, inputs or fact.in_features, known)
