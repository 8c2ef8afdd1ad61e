"""The reference's modules in place of QUANT's, in the running engine."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.ignore_lists import Recipe, matcher
from quantcheck._checks.logits import measure as logits
from quantcheck._checks.probes.measure import probe_group
from quantcheck._checks.session import Session
from quantcheck._checks.vision import measure as images
from quantcheck._checks.vision.processed_images import ProcessedImages
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._hooks.replies import Tensors
from quantcheck._hooks.worker import Instrument
from quantcheck._lint.module_map import FusedModule
from quantcheck._lint.recipe import read_recipe
from quantcheck._metrics.statistics import mean
from quantcheck._repair.aligned_reference import AlignedReference, added_bytes
from quantcheck._runner.explore.messages import Restored
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts

_MOST_REMEMBERED_BYTES = 2**31
# Each prompt's KL, token by token.
Losses = dict[int, list[float]]


class Restorer:
    def __init__(
        self, session: Session, aligned: AlignedReference, images: ProcessedImages
    ) -> None:
        self.session, self.manifest, self.aligned = session, session.manifest, aligned
        self.images = images
        self._held: set[str] = set()
        self._can_resume, self._remembered = dict[str, bool](), 0
        # By unit that has answered as the reference's: whether its rows go head by head.
        self._by_head: dict[str, bool] = {}

    @cached_property
    def units(self) -> list[FusedModule]:
        """Those of the language model's layers, if they are quantized or plain projections."""
        module_map = self.aligned.module_map
        probed = {self.aligned.naming.module(it.site) for it in self.manifest.projections}
        return [
            unit
            for unit in module_map.units
            if unit.name.startswith(module_map.layers)
            and any(
                it.is_quantized or (it.name in probed and unit.kind != "router")
                for it in unit.members
            )
        ]

    def what_if(self, globs: list[str]) -> Restored:
        units: dict[str, FusedModule] = {}
        for glob in globs:
            for unit in (it for it in self._matched(glob) if it.name not in units):
                units |= {it.name: it for it in self.aligned.group(unit.members[0].name)}
        before = self.at_first
        try:
            self.hold(list(units.values()))
            after = self.losses()
        finally:
            self.hold([])
        return Restored(
            modules=[name for it in units.values() for name in it.listed_names],
            added_bytes=added_bytes(list(units.values())),
            kl_before=pooled(before),
            kl=pooled(after),
        )

    def _matched(self, entry: str) -> list[FusedModule]:
        """An entry for what is in 16 bits already, and can't be restored, matches no unit."""
        matches, recipe = matcher(entry), self._recipe

        def is_named(stored: str) -> bool:
            names = {stored, recipe.module_name(stored)}
            if stored.endswith(".experts"):
                names |= {f"{name}.0.down_proj" for name in names}
            return any(map(matches, names))

        matched = [
            unit
            for unit in self.units
            if any(map(is_named, {unit.name, *(member.name for member in unit.members)}))
        ]
        if not (matched or any(map(is_named, recipe.unquantized))):
            example = self.units[0].name if self.units else "it has none"
            raise QuantcheckError(f"{entry} matches no projection of a layer, such as {example}.")
        return matched

    @cached_property
    def _recipe(self) -> Recipe:
        return read_recipe(self.aligned.module_map)

    @cached_property
    def at_first(self) -> Losses:
        return self.losses()

    def losses(self) -> Losses:
        """On the text prompts, in the batches that `compare` uses."""
        session, manifest, found = self.session, self.manifest, Losses()
        for number, batch in enumerate(session.through("scoring", manifest.batches)):
            sequences = [manifest.sequences[index] for index in batch]
            self.prefill(str(number), [it.token_ids for it in sequences])
            found |= {it.prompt: it.kl for it in logits.scores_of(session, sequences, number)}
        return found

    def image_losses(self) -> Losses:
        return {score.prompt: score.kl for score in images.score(self.session, self.images)}

    def prefill(self, name: str, token_ids: list[list[int]]) -> None:
        """Layers before the first that is restored run only the first time, if that is safe."""
        session, site_of = self.session, self.aligned.module_map.site_of
        if name not in self._can_resume and not self._held:
            self._remembered += 4 * sum(map(len, token_ids)) * session.width * len(session.layers)
            self._can_resume[name] = self._remembered <= _MOST_REMEMBERED_BYTES
            if self._can_resume[name]:
                whole = session.prefill(token_ids, [], remember_as=name)
                # A layer may read more of those before it than their output, such as their cache.
                last = session.prefill(token_ids, [], resume=(name, len(session.layers) - 1))
                self._can_resume[name] = not last.problems and last.checksums == whole.checksums
                if self._can_resume[name]:
                    return
        first = min((sites.layer_of(site_of(it)) or 0 for it in self._held), default=0)
        resume = (name, first) if self._can_resume.get(name) else None
        if session.prefill(token_ids, [], resume=resume).problems:
            self._can_resume[name] = False
            session.prefill(token_ids, [])

    def hold(self, units: list[FusedModule]) -> None:
        """These, and no others, are the reference's from now on."""
        for name in self._held - {it.name for it in units}:
            self._put_back(name)
        for unit in (it for it in units if it.name not in self._held):
            if unit.kind == "experts":
                self._substitute_experts(unit)
            else:
                self._substitute(unit)

    def _put_back(self, name: str) -> None:
        self.session.ask_all(Instrument.put_back, key=name)
        self._held.discard(name)

    def _substitute(self, unit: FusedModule) -> None:
        """The recorded probes say whether it then answers as the reference does."""
        names, module = {it.name for it in unit.members}, self.aligned.naming.module
        facts = [it for it in self.manifest.projections if module(it.site) in names]
        if {module(it.site) for it in facts} != names:
            raise UnmeasurableError(f"the engine does not run {unit.name} as a plain projection")
        known = self._by_head.get(unit.name)
        for by_head in (False, True)[: 1 + (len(facts) > len(names))] if known is None else [known]:
            self._held.add(unit.name)
            tensors = dict(self._parts(names, facts, by_head))
            self.session.ask_all(Instrument.substitute, key=unit.name, tensors=tensors)
            if known is not None or self._answers_rightly(facts):
                self._by_head[unit.name] = by_head
                return
            self._put_back(unit.name)
        raise UnmeasurableError(
            f"the reference's {unit.name} does not give the reference's answers inside QUANT, "
            "whose basis is not understood"
        )

    def _parts(
        self, names: set[str], facts: list[ProjectionFacts], by_head: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """One stored tensor may hold several of the engine's parts, whole or head by head."""
        dtype = getattr(torch, self.session.info.dtype)
        heads = self.aligned.module_map.checkpoint.size("num_key_value_heads") if by_head else 1
        heads = heads or self.aligned.module_map.checkpoint.size("num_attention_heads") or 1
        for name in names:
            own = [it for it in facts if self.aligned.naming.module(it.site) == name]
            widths = [it.out_features // heads for it in own]
            for leaf, tensor in self.aligned.tensors(name).items():
                if len(tensor) != heads * sum(widths):
                    raise UnmeasurableError(f"the engine runs {name} in another shape")
                parts = tensor.to(dtype).unflatten(0, (heads, -1)).split(widths, 1)
                for fact, part in zip(own, parts, strict=True):
                    yield f"{leaf}/{fact.site}", part.flatten(0, 1)

    def _answers_rightly(self, facts: list[ProjectionFacts]) -> bool:
        group, own = sites.group_of(facts[0].site), {it.site for it in facts}
        probes = probe_group(self.session, group, self.session.basis.scale, only=facts).probes
        return {it.site for it in probes if it.score.error < thresholds.RESTORED_ERROR} == own

    def _substitute_experts(self, unit: FusedModule) -> None:
        dtype, layer = (
            getattr(torch, self.session.info.dtype),
            self.aligned.module_map.site_of(unit.name),
        )
        mixtures = [
            it.site
            for it in self.manifest.mixtures
            if sites.group_of(it.site) == sites.group_of(layer)
        ]
        if len(mixtures) != 1:
            raise UnmeasurableError(f"the engine does not run {unit.name} as routed experts")
        tensors: Tensors = {
            f"{leaf}/{member.expert}/{member.role}": it.to(dtype)
            for member in unit.members
            for leaf, it in self.aligned.tensors(member.name).items()
        }
        self._held.add(unit.name)
        call = Instrument.substitute_experts
        self.session.ask_all(call, key=unit.name, site=mixtures[0], tensors=tensors)


def pooled(losses: Losses, prompts: list[int] | None = None) -> float:
    return mean(
        [it for prompt in (losses if prompts is None else prompts) for it in losses[prompt]]
    )
