"""All that the rules may look at, and the findings that they draft."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.schemes import Declared, Scheme, declared_format, module_scheme
from quantcheck._diagnosis import expected
from quantcheck._options import EngineFlags
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._schema import sites
from quantcheck._schema.measurements import Answer, Measurements, Probe, ProjectionFacts, Range
from quantcheck._schema.report import Severity

Blame = Literal["weights", "engine", "config", "dtype", "kv-cache", "flags", "unknown"]


@dataclass(eq=False)
class Draft:
    """A finding before it has its index. One with `blame` is a defect, not loss or a symptom."""

    code: str
    severity: Severity
    message: str
    fix: str
    # The first is its location.
    sites: list[str] = field(default_factory=list)
    blame: Blame | None = None
    cause: "Draft | None" = None
    evidence: dict[str, Any] = field(default_factory=dict)
    # The sites' names, for a finding that was read from the files and so knows them already.
    modules: list[str] = field(default_factory=list)


@dataclass
class Case:
    measured: Measurements
    checkpoint: Checkpoint
    flags: EngineFlags
    prompts: list[Prompt]
    # None when there is no reference.
    manifest: Manifest | None = None

    @cached_property
    def naming(self) -> Naming:
        return Naming(self.checkpoint)

    @cached_property
    def declared(self) -> Declared:
        return declared_format(self.checkpoint, self.measured.engine.quantization)

    @cached_property
    def facts(self) -> dict[str, ProjectionFacts]:
        return {fact.site: fact for fact in self.manifest.projections} if self.manifest else {}

    @cached_property
    def ranges(self) -> dict[str, Range]:
        return {found.site: found for found in self.measured.ranges}

    @cached_property
    def reference_ranges(self) -> dict[str, Range]:
        return {found.site: found for found in self.manifest.ranges} if self.manifest else {}

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """By projection. Parts that the checkpoint stores as one tensor count together."""
        values: dict[str, int] = {}
        for fact in self.facts.values():
            module = self.naming.module(fact.site)
            values[module] = values.get(module, 0) + fact.in_features * fact.out_features
        schemes = {}
        for site in self.facts:
            tensors = self.naming.tensors(site)
            if site == sites.HEAD and (self.declared.at_load or not tensors):
                schemes[site] = self.embedding_scheme
            else:
                schemes[site] = module_scheme(
                    self.declared, tensors, values[self.naming.module(site)]
                )
        return schemes

    @property
    def reference_answers(self) -> list[Answer]:
        return self.manifest.answers if self.manifest else []

    @property
    def embedding_scheme(self) -> Scheme:
        if self.declared.at_load:
            return Scheme()
        return module_scheme(self.declared, self.naming.tensors(sites.EMBEDDING), None)

    @property
    def has_quantized_cache(self) -> bool:
        return self.measured.engine.kv_cache_dtype not in ("auto", "bfloat16", "float16")

    @property
    def narrowest_bits(self) -> int:
        widths = [scheme.bits for scheme in self.schemes.values()]
        if not widths or (self.manifest and self.manifest.mixtures):
            widths.append(self.declared.narrowest.bits)
        cache = 4 if "4" in self.measured.engine.kv_cache_dtype.replace("e4m3", "") else 8
        return min([*widths, cache if self.has_quantized_cache else 16])

    def expected_probe_error(self, site: str) -> float:
        scheme = self.schemes[site]
        crest = self._static_crest(site) if scheme.activations.static else thresholds.PROBE_CREST
        probe = self._probes.get(site)
        cost = expected.expected_error(scheme, crest, probe.amplification if probe else 1.0)
        return math.hypot(cost, self.measured.basis.centring) if site == sites.HEAD else cost

    def own_error_limit(self, outer: str) -> float:
        """For a layer or a sublayer, from the costliest projection in it, on real inputs."""
        inside = [fact for site, fact in self.facts.items() if sites.is_within(site, outer)]
        schemes = [self.schemes[fact.site] for fact in inside]
        errors = [self.expected_probe_error(fact.site) for fact in inside]
        for fact, scheme in zip(inside, schemes, strict=True):
            probe = self._probes.get(fact.site)
            factor = probe.real_amplification if probe else 1.0
            errors.append(expected.expected_error(scheme, fact.input_crest, factor))
        mixtures = self.manifest.mixtures if self.manifest else []
        if not inside or any(sites.is_within(mixture.site, outer) for mixture in mixtures):
            schemes.append(self.declared.narrowest)
            errors.append(expected.expected_error(self.declared.narrowest))
        if all(scheme.bits >= 16 for scheme in schemes) and not self.has_quantized_cache:
            return thresholds.UNQUANTIZED_OWN_ERROR_LIMIT
        limit = max(thresholds.LEAST_OWN_ERROR_LIMIT, thresholds.OWN_ERROR_MARGIN * max(errors))
        return limit * thresholds.SUBLAYER_MARGIN if sites.path_of(outer) else limit

    def order(self, site: str) -> tuple[float, float]:
        """Sorts sites as the model runs them."""
        position = self._positions.get(site.partition(".experts")[0], float("inf"))
        return sites.depth_of(site), position

    @cached_property
    def _probes(self) -> dict[str, Probe]:
        return {probe.site: probe for probe in self.measured.probes}

    @cached_property
    def _positions(self) -> dict[str, float]:
        known = self.reference_ranges or self.ranges or self.facts
        return {site: index for index, site in enumerate(known)}

    def _static_crest(self, site: str) -> float:
        """One scale for all tokens must span the largest input that the reference saw."""
        fact = self.facts[site]
        peak = self.reference_ranges.get(fact.norm or site + sites.INPUT)
        return max(fact.input_crest, peak.absmax / max(fact.probe_rms, 1e-20) if peak else 0)
