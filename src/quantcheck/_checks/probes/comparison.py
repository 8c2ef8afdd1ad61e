"""Compare QUANT's loaded projections with the reference's, through the engine's own kernels.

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
    score_outputs,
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
    """Return which outputs are known for the band rows.

    `rotation` is the residual stream's, so it applies to the projections that write there.
    """
    writes = fact.norm is None and not sites.block_of(sites.group_of(fact.site))
    is_rotated = writes and rotation is not None and len(rotation) == fact.out_features
    return BandOutputs(fact.band_stride, rotation if is_rotated else None)


class ProbeComparison:
    """Probes one group of QUANT's against the tensors of `record_probes`, on the device."""

    def __init__(self, prober: Prober, recorded: dict[str, Tensor], basis: ResidualMap) -> None:
        self._prober, self._recorded = prober, StoredProbes(recorded, prober.adapter.device)
        self._basis = basis.on(prober.adapter.device)
        self._outputs: dict[str, Tensor] = {}
        self._probed: dict[str, ProjectionFacts] = {}
        self._unpaired: dict[str, str] = {}

    def probes(self, facts: list[ProjectionFacts]) -> list[Probe]:
        """Probe each projection. One that has no match in QUANT costs no other its probe."""
        self._mask_padding(facts)
        found = []
        for fact in facts:
            try:
                found.append(self._probe(fact))
                self._probed[fact.site] = fact
            except UnmeasurableError as error:
                self._unpaired[fact.site] = str(error)
        return found

    def norm_changes(self) -> list[NormChange]:
        return [self._norm_change(site) for site in self._prober.norms if self._is_recorded(site)]

    def unprobed(self) -> dict[str, str]:
        """Return why each of the group's other norms and projections got no probe."""
        prober = self._prober
        found = [site for fused in prober.structure.projections.values() for site in fused.sites]
        left = [site for site in found if prober.holds(site) and site not in self._probed]
        left = [site for site in left if site.partition("[")[0] not in self._probed]
        left += [site for site in prober.norms if not self._is_recorded(site)]
        return (
            dict.fromkeys(left, "the recording has no counterpart of it")
            | prober.uncallable
            | self._unpaired
        )

    def _probe(self, fact: ProjectionFacts) -> Probe:
        inputs, expected = self.inputs_and_outputs(fact)
        actual = self._outputs[fact.site] = self._prober.outputs(fact.site, inputs)
        probe = Probe(site=fact.site, score=self._score(actual, expected, fact))
        white = white_rows(inputs)
        probe.amplification, probe.real_amplification = amplification(
            inputs, actual, white, self._prober.outputs(fact.site, white)
        )
        if fact.norm and not self._norm_change(fact.norm).error < thresholds.SAME_NORM:
            plain = self._recorded.norm(fact.norm)(self._normalized(fact.norm))
            probe.without_norm = self._score(self._prober.outputs(fact.site, plain), expected, fact)
        if fact.producer in self._probed and fact.producer:
            probe.pair = self._pair(fact, fact.producer)
            inputs = self._fed(fact, self._outputs[fact.producer])
        is_rotated = fact.norm is not None and self._basis.rotation is not None
        if is_rotated or (probe.pair and probe.pair.cancellation < 0):
            bands = band_rows(inputs)
            outputs = self._prober.outputs(fact.site, bands)
            probe.quiet_band = quietest_band(bands, outputs, expected)
        return probe

    def inputs_and_outputs(self, fact: ProjectionFacts) -> tuple[Tensor, Tensor]:
        """Return the inputs for QUANT's projection and its expected outputs, in QUANT's basis."""
        outputs = self._recorded.outputs("answer", fact)
        if fact.norm is None:
            return self._recorded.inputs(fact.site), self._in_basis(outputs)
        return self.through_norm(fact.norm), outputs

    def residual_writes(self, facts: list[ProjectionFacts]) -> list[tuple[Tensor, Tensor]]:
        """Return both models' outputs of each projection that writes to the residual stream."""
        self._mask_padding(facts)
        found, by_site = [], {fact.site: fact for fact in facts}
        for fact in facts:
            if fact.norm is None and fact.out_features == self._prober.structure.hidden_size:
                rows, kind = self.inputs_and_outputs(fact)[0], "answer"
                if fact.producer:
                    given = self.inputs_and_outputs(by_site[fact.producer])[0]
                    rows, kind = self._fed(fact, self._prober.outputs(fact.producer, given)), "pair"
                expected = self._recorded.outputs(kind, fact)
                actual = self._prober.outputs(fact.site, rows)
                found.append((expected[NOISE].cpu(), actual[NOISE].cpu()))
        return found

    def through_norm(self, norm: str) -> Tensor:
        """Return the recorded normalized inputs, with the gain and offset of QUANT's norm."""
        own, rows = self._prober.norms.get(norm), self._normalized(norm)
        if own is None or rows.shape[1] != len(own.gain):
            raise UnmeasurableError(f"QUANT has no norm to match the reference's {norm}")
        return own(rows)

    def _mask_padding(self, facts: list[ProjectionFacts]) -> None:
        """Find the all-zero channels that publishers add so that more ranks divide a block."""
        projections = self._prober.structure.projections
        for fact in facts:
            reader = projections.get(fact.site)
            if fact.producer and reader and reader.linear.in_features > fact.in_features:
                producer = next(other for other in facts if other.site == fact.producer)
                with suppress(UnmeasurableError):
                    rows = self.inputs_and_outputs(producer)[0]
                    used = self._prober.outputs(producer.site, rows)[NOISE].any(0)
                    if used.sum() == fact.in_features and len(used) == reader.linear.in_features:
                        self._prober.in_use[sites.parent_of(fact.site)] = used

    def _is_recorded(self, norm: str) -> bool:
        return self._recorded.norm_width(norm) == len(self._prober.norms[norm].gain)

    def _normalized(self, norm: str) -> Tensor:
        rows = self._recorded.inputs(norm)
        return (
            self._basis.rotate(rows)
            if rows.shape[1] == self._prober.structure.hidden_size
            else rows
        )

    def _in_basis(self, outputs: Tensor) -> Tensor:
        return (
            self._basis(outputs)
            if outputs.shape[1] == self._prober.structure.hidden_size
            else outputs
        )

    def _norm_change(self, site: str) -> NormChange:
        actual, expected = self._prober.norms[site], self._recorded.norm(site)
        error, gain = error_and_gain(actual.stacked(), expected.stacked())
        return NormChange(site=site, error=error, gain=gain)

    def _fed(self, fact: ProjectionFacts, produced: Tensor) -> Tensor:
        """Return a producer's outputs as inputs to its reader, at the size of real ones."""
        fed: Any = self._prober.spread_over_heads(produced.float(), fact.in_features)
        return self._recorded.level(fact).mul(fed)

    def _pair(self, fact: ProjectionFacts, producer: str) -> PairProbe:
        """Probe a projection behind its producer, and measure whether their errors cancel."""

        def behind(produced: Tensor) -> Tensor:
            return self._prober.outputs(fact.site, self._fed(fact, produced))

        expected = self._in_basis(self._recorded.outputs("pair", fact))
        produced, first = self._outputs[producer], self._probed[producer]
        chained = behind(produced)
        intended = self._recorded.outputs("answer", first)[: NOISE.stop]
        own = (behind(intended)[NOISE] - expected[NOISE]).flatten()
        # The producer's error goes through on its own. As `chained` minus the outputs above, it
        # would share their activation rounding, which would look like cancellation.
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
        return score_outputs(actual, expected, inputs or fact.in_features, known)
