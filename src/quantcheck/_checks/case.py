"""One run of QUANT in an engine, with all that its rules may look at."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.schemes import UNKNOWN, Scheme, narrowest
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.expected_error import expected_error
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.logits.budget import narrowest_bits
from quantcheck._checks.probes.records import Basis, Probe, ProbesRecord
from quantcheck._checks.range.records import RangeRecord
from quantcheck._lint.records import Inventory
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._schema import sites
from quantcheck._schema.measurements import (
    Answer,
    Measurements,
    ProjectionFacts,
    Range,
    Record,
    Records,
)

_Kind = TypeVar("_Kind", bound=Record)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Case:
    measured: Measurements
    inventory: Inventory
    flags: EngineFlags
    prompts: list[Prompt]
    # None when there is no reference.
    manifest: Manifest | None = None
    common: Records = field(default_factory=Records)
    # The reference's files, if it was published quantized.
    published: Inventory | None = None
    _schemes: dict[str, Scheme] = field(default_factory=dict, init=False)
    _results: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    def of(self, kind: type[_Kind]) -> _Kind:
        """Return a check's record of this run."""
        return self.measured.of(kind)

    @cached_property
    def naming(self) -> Naming:
        stored = self.inventory
        return Naming(Checkpoint("", Path(), config=stored.sizes, tensors=stored.tensors))

    @property
    def basis(self) -> Basis:
        """How QUANT's residual stream relates to the reference's."""
        return self.of(ProbesRecord).basis or Basis()

    @property
    def online_scheme(self) -> Scheme | None:
        """The narrowest scheme that the engine gives unquantized files, if it quantizes them."""
        info = self.measured.engine
        if (
            not info.quantization
            or info.quantized_modules == 0
            or self.inventory.scheme is not None
        ):
            return None
        online = self.inventory.online
        return UNKNOWN if online is None else narrowest(online.values())

    @property
    def narrowest(self) -> Scheme:
        """The scheme with the fewest bits among those that QUANT ran with."""
        return self.online_scheme or self.inventory.scheme or Scheme()

    @property
    def bits(self) -> int:
        """The fewest bits in QUANT's scheme and KV cache, which choose its default KL budget."""
        return narrowest_bits(str(self.narrowest), self.measured.engine.kv_cache_dtype)

    @cached_property
    def facts(self) -> dict[str, ProjectionFacts]:
        """What the reference's run showed about each projection, by site."""
        return {fact.site: fact for fact in self.manifest.projections} if self.manifest else {}

    @cached_property
    def ranges(self) -> dict[str, Range]:
        return {peak.site: peak for peak in self.of(RangeRecord).ranges}

    @cached_property
    def reference_ranges(self) -> dict[str, Range]:
        return {peak.site: peak for peak in self.manifest.ranges} if self.manifest else {}

    def scheme(self, site: str) -> Scheme:
        """Return a site's scheme: QUANT's, or the reference's if that is coarser.

        The site is a projection, an expert or the embedding.
        """
        if site not in self._schemes:
            found = [self.own_scheme(site)]
            if (theirs := self.reference_scheme(site)) != UNKNOWN:
                found.append(theirs)
            self._schemes[site] = max(found, key=expected_error)
        return self._schemes[site]

    @property
    def reference_answers(self) -> list[Answer]:
        recorded = self.manifest.answers if self.manifest else []
        return self.of(GenerationRecord).parsed_reference or recorded

    @property
    def has_quantized_cache(self) -> bool:
        return self.measured.engine.kv_cache_dtype not in ("auto", "bfloat16", "float16")

    def expected_probe_error(self, site: str) -> float:
        """Return the relative error that a projection's format and the engine cost on probes."""
        scheme = self.scheme(site)
        crest = self._static_crest(site) if scheme.activations.static else thresholds.PROBE_CREST
        probe = self._probes.get(site)
        cost = expected_error(scheme, crest, probe.amplification if probe else 1.0)
        cost = math.hypot(cost, self._noise(site))
        return math.hypot(cost, self.basis.centring) if site == sites.LM_HEAD else cost

    def expected_layer_error(self, outer: str) -> float:
        """Return the expected error of a layer's or sublayer's worst projection, on real inputs."""
        errors = [expected_error(scheme) for scheme in self._unprobed_schemes(outer)]
        for fact in self.facts.values():
            if not sites.is_within(fact.site, outer):
                continue
            probe = self._probes.get(fact.site)
            factor = probe.real_amplification if probe else 1.0
            errors.append(self.expected_probe_error(fact.site))
            errors.append(expected_error(self.scheme(fact.site), fact.input_crest, factor))
        return max(errors)

    def own_error_limit(self, outer: str) -> float:
        """Return the largest own error that is healthy for a layer or a sublayer."""
        schemes = [self.scheme(site) for site in self.facts if sites.is_within(site, outer)]
        schemes += self._unprobed_schemes(outer)
        if narrowest(schemes).bits >= 16 and not self.has_quantized_cache:
            return self.beyond_noise(outer, thresholds.UNQUANTIZED_OWN_ERROR_LIMIT)
        margin = thresholds.OWN_ERROR_MARGIN * self.expected_layer_error(outer)
        limit = max(thresholds.LEAST_OWN_ERROR_LIMIT, margin)
        limit *= thresholds.SUBLAYER_MARGIN if outer != sites.group_of(outer) else 1
        return self.beyond_noise(outer, limit)

    def beyond_noise(self, site: str, limit: float) -> float:
        """Raise a limit on a site's error by what the engine adds to it from run to run."""
        return math.hypot(limit, thresholds.NOISE_MARGIN * self._noise(site))

    @property
    def kl_floor(self) -> float:
        """The reference's KL from itself, or 0 where that was not measured."""
        return (self.manifest and self.manifest.kl_floor) or 0.0

    def order(self, site: str) -> tuple[float, float]:
        """Return a key that sorts sites in the order of the forward pass."""
        position = self._positions.get(site.partition(".experts")[0], float("inf"))
        return sites.depth_of(site), position

    def reference_scheme(self, site: str) -> Scheme:
        """Return a site's scheme in the reference, which may have been published quantized."""
        return self._reference.scheme(site) if self._reference else Scheme()

    def own_scheme(self, site: str) -> Scheme:
        """Return a site's scheme in QUANT alone."""
        if site == sites.LM_HEAD and not self.naming.tensors(site):
            site = sites.EMBEDDING
        if self.online_scheme == UNKNOWN and not site.startswith(sites.TAIL):
            return Scheme() if site in (sites.EMBEDDING, sites.LM_HEAD) else UNKNOWN
        if sites.is_auxiliary(site) and ".experts." in site:
            return self.own_scheme(site.partition(".experts.")[0] + ".experts")
        if (expert := sites.expert_of(site)) and expert[0] != site:
            return self.own_scheme(expert[0])
        module, schemes = self.naming.module(site), self.loaded_schemes
        if module in schemes or self.naming.tensors(site).keys() & {"weight"}:
            return schemes.get(module, Scheme())
        # A block, or a projection that the files spell otherwise.
        return narrowest(
            scheme for name, scheme in schemes.items() if sites.is_within(name, module)
        )

    def _noise(self, site: str) -> float:
        return self.manifest.noise.get(site, 0.0) if self.manifest else 0.0

    def _unprobed_schemes(self, outer: str) -> list[Scheme]:
        """Return the schemes of a block's experts, or its own if no projection was probed."""
        moe_blocks = self.manifest.mixtures if self.manifest else []
        experts = [
            f"{block.site}.experts" for block in moe_blocks if sites.is_within(block.site, outer)
        ]
        is_probed = any(sites.is_within(site, outer) for site in self.facts)
        return list(map(self.scheme, experts if is_probed else [outer]))

    @cached_property
    def loaded_schemes(self) -> dict[str, Scheme]:
        """Each module's scheme: as stored, or as the engine quantized it on loading."""
        online = self.inventory.online if self.measured.engine.quantization else None
        return self.inventory.schemes | (online or {})

    @cached_property
    def _reference(self) -> "Case | None":
        return replace(self, inventory=self.published, published=None) if self.published else None

    @cached_property
    def _probes(self) -> dict[str, Probe]:
        return {probe.site: probe for probe in self.of(ProbesRecord).probes}

    @cached_property
    def _positions(self) -> dict[str, float]:
        known = self.reference_ranges or self.ranges or self.facts
        return {site: index for index, site in enumerate(known)}

    def _static_crest(self, site: str) -> float:
        """Return the crest factor that a static activation scale is sized for.

        One scale for all tokens must span the largest input that the reference saw.
        """
        fact = self.facts[site]
        peak = self.reference_ranges.get(fact.norm or site + sites.INPUT)
        return max(fact.input_crest, peak.absmax / max(fact.probe_rms, 1e-20) if peak else 0)


def case_of(evidence: Evidence) -> Case | None:
    """Return QUANT's eager run, or None if there is none that rules could judge."""
    measured, linted = evidence.measured, evidence.linted
    if not isinstance(measured, Measurements) or linted is None:
        return None
    if evidence.command == "compare" and evidence.manifest is None:
        return None
    return Case(
        measured,
        linted.inventory,
        evidence.flags,
        evidence.prompts,
        evidence.manifest,
        evidence.common,
        linted.reference,
    )


def once_per_case(compute: Callable[[Case], _Result]) -> Callable[[Case], _Result]:
    """Cache a result that several checks' rules read."""

    @wraps(compute)
    def cached(case: Case) -> _Result:
        if compute not in case._results:
            case._results[compute] = compute(case)
        return case._results[compute]

    return cached
