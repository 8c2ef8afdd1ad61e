"""Put the reference's modules in place of QUANT's in the running engine, and measure KL."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.ignore_lists import Recipe, matcher
from quantcheck._checks.inputs import ProcessedImages
from quantcheck._checks.logits import scoring
from quantcheck._checks.probes.measure import probe_group
from quantcheck._checks.session import Session
from quantcheck._checks.vision import measure as vision
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._hooks.rpc import Tensors
from quantcheck._lint.module_map import FusedModule
from quantcheck._lint.recipe import read_recipe
from quantcheck._metrics.statistics import mean
from quantcheck._repair import substitutes
from quantcheck._repair.aligned_reference import AlignedReference, added_bytes
from quantcheck._repair.layer_cache import cache_layers, skip_layers
from quantcheck._repair.records import Restored
from quantcheck._schema import sites
from quantcheck._schema.measurements import ProjectionFacts

# The limit on the layer outputs that are cached, so that unchanged layers need not run again.
_MAX_CACHED_BYTES = 2**31
# The KL of each token, by prompt.
TokenKL = dict[int, list[float]]


class Restorer:
    """Swaps the reference's weights into a loaded QUANT, one fused module at a time."""

    def __init__(
        self, session: Session, aligned: AlignedReference, images: ProcessedImages
    ) -> None:
        self.session, self.manifest, self.aligned = session, session.manifest, aligned
        self.images = images
        self._restored: set[str] = set()
        # By batch: whether a prefill may start from its cached layer outputs.
        self._can_resume: dict[str, bool] = {}
        self._cached_bytes = 0
        # By module whose substitution the probes confirmed: whether its rows go head by head.
        self._is_interleaved: dict[str, bool] = {}

    @cached_property
    def restorable(self) -> list[FusedModule]:
        """The modules of the language model's layers that are quantized or plain projections."""
        module_map = self.aligned.module_map
        probed = {self.aligned.naming.module(facts.site) for facts in self.manifest.projections}
        return [
            fused
            for fused in module_map.fused_modules
            if fused.name.startswith(module_map.layers)
            and any(
                projection.is_quantized or (projection.name in probed and fused.kind != "router")
                for projection in fused.projections
            )
        ]

    def what_if(self, globs: list[str]) -> Restored:
        """Measure mean KL with and without the matching modules restored, then undo that."""
        by_name: dict[str, FusedModule] = {}
        for glob in globs:
            for matched in self._matching(glob):
                if matched.name not in by_name:
                    group = self.aligned.group(matched.projections[0].name)
                    by_name |= {fused.name: fused for fused in group}
        modules, before = list(by_name.values()), self.initial_kl
        try:
            self.restore_only(modules)
            after = self.text_kl()
        finally:
            self.restore_only([])
        return Restored(
            modules=[name for fused in modules for name in fused.listed_names],
            added_bytes=added_bytes(modules),
            kl_before=mean_kl(before),
            kl=mean_kl(after),
        )

    def _matching(self, entry: str) -> list[FusedModule]:
        """Return the restorable modules that an entry of an ignore list names.

        An entry that names only what is already in 16 bits, and can't be restored, gives an empty
        list. One that names nothing at all is an error.
        """
        matches, recipe = matcher(entry), self._recipe

        def is_named(stored: str) -> bool:
            names = {stored, recipe.module_name(stored)}
            if stored.endswith(".experts"):
                names |= {f"{name}.0.down_proj" for name in names}
            return any(map(matches, names))

        matched = [
            fused
            for fused in self.restorable
            if is_named(fused.name) or any(is_named(part.name) for part in fused.projections)
        ]
        if not (matched or any(map(is_named, recipe.unquantized))):
            example = self.restorable[0].name if self.restorable else "it has none"
            raise QuantcheckError(f"{entry} matches no projection of a layer, such as {example}.")
        return matched

    @cached_property
    def _recipe(self) -> Recipe:
        return read_recipe(self.aligned.module_map)

    @cached_property
    def initial_kl(self) -> TokenKL:
        """KL on the text prompts before any module is restored."""
        return self.text_kl()

    def text_kl(self) -> TokenKL:
        """Measure KL on the text prompts, in the batches that `compare` uses."""
        session, manifest, token_kl = self.session, self.manifest, TokenKL()
        for number, batch in enumerate(session.track("scoring", manifest.batches)):
            sequences = [manifest.sequences[index] for index in batch]
            self.prefill(str(number), [sequence.token_ids for sequence in sequences])
            scores = scoring.scores_of(session, sequences, number)
            token_kl |= {score.prompt: score.kl for score in scores}
        return token_kl

    def image_kl(self) -> TokenKL:
        """Measure KL on the image prompts."""
        return {score.prompt: score.kl for score in vision.score(self.session, self.images)}

    def prefill(self, name: str, token_ids: list[list[int]]) -> None:
        """Prefill the batch called `name`.

        The layers before the first restored one run only the first time, if that is safe.
        """
        session, site_of = self.session, self.aligned.module_map.site_of
        if name not in self._can_resume and not self._restored:
            self._cached_bytes += (
                4 * sum(map(len, token_ids)) * session.hidden_size * len(session.layers)
            )
            self._can_resume[name] = self._cached_bytes <= _MAX_CACHED_BYTES
            if self._can_resume[name]:
                whole = session.prefill(token_ids, [cache_layers(batch=name)])
                # A layer may read more of those before it than their output, such as their cache.
                last = session.prefill(
                    token_ids, [skip_layers(batch=name, until=len(session.layers) - 1)]
                )
                self._can_resume[name] = not last.problems and last.checksums == whole.checksums
                if self._can_resume[name]:
                    return
        first = min((sites.layer_of(site_of(module)) or 0 for module in self._restored), default=0)
        hooks = [skip_layers(batch=name, until=first)] if self._can_resume.get(name) else []
        if session.prefill(token_ids, hooks).problems:
            self._can_resume[name] = False
            session.prefill(token_ids, [])

    def restore_only(self, modules: list[FusedModule]) -> None:
        """Give these modules the reference's weights, and every other module QUANT's."""
        for name in self._restored - {fused.name for fused in modules}:
            self._undo(name)
        for fused in modules:
            if fused.name in self._restored:
                continue
            if fused.kind == "experts":
                self._substitute_experts(fused)
            else:
                self._substitute(fused)

    def _undo(self, name: str) -> None:
        self.session.call_all(substitutes.undo_substitution, key=name)
        self._restored.discard(name)

    def _substitute(self, fused: FusedModule) -> None:
        """Substitute a fused linear layer, in the row order that passes the recorded probes."""
        names = {projection.name for projection in fused.projections}
        module_of = self.aligned.naming.module
        projections = [
            facts for facts in self.manifest.projections if module_of(facts.site) in names
        ]
        if {module_of(facts.site) for facts in projections} != names:
            raise UnmeasurableError(f"the engine does not run {fused.name} as a plain projection")
        known = self._is_interleaved.get(fused.name)
        if known is not None:
            row_orders = [known]
        elif len(projections) > len(names):
            row_orders = [False, True]
        else:
            row_orders = [False]
        for is_interleaved in row_orders:
            self._restored.add(fused.name)
            tensors = dict(self._split_tensors(names, projections, is_interleaved))
            self.session.call_all(substitutes.substitute, key=fused.name, tensors=tensors)
            if known is not None or self._passes_probes(projections):
                self._is_interleaved[fused.name] = is_interleaved
                return
            self._undo(fused.name)
        raise UnmeasurableError(
            f"the reference's {fused.name} does not give the reference's outputs inside QUANT, "
            "whose basis is not understood"
        )

    def _split_tensors(
        self, names: set[str], projections: list[ProjectionFacts], is_interleaved: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the reference's tensors for each projection, as `weight/SITE` and `bias/SITE`.

        One stored tensor may hold several of the engine's projections, one after another or
        interleaved head by head.
        """
        dtype = getattr(torch, self.session.info.dtype)
        checkpoint = self.aligned.module_map.checkpoint
        heads = checkpoint.size("num_key_value_heads") if is_interleaved else 1
        heads = heads or checkpoint.size("num_attention_heads") or 1
        for name in names:
            own = [facts for facts in projections if self.aligned.naming.module(facts.site) == name]
            sizes = [facts.out_features // heads for facts in own]
            for parameter, tensor in self.aligned.tensors(name).items():
                if len(tensor) != heads * sum(sizes):
                    raise UnmeasurableError(f"the engine runs {name} in another shape")
                parts = tensor.to(dtype).unflatten(0, (heads, -1)).split(sizes, 1)
                for facts, part in zip(own, parts, strict=True):
                    yield f"{parameter}/{facts.site}", part.flatten(0, 1)

    def _passes_probes(self, projections: list[ProjectionFacts]) -> bool:
        """Whether each projection gives the reference's outputs on the recorded probe inputs."""
        group = sites.group_of(projections[0].site)
        probes = probe_group(self.session, group, self.session.basis.scale, only=projections).probes
        noise = self.session.manifest.noise
        passed = {
            probe.site
            for probe in probes
            if probe.score.error
            < thresholds.RESTORED_ERROR + thresholds.NOISE_MARGIN * noise.get(probe.site, 0.0)
        }
        return passed == {facts.site for facts in projections}

    def _substitute_experts(self, fused: FusedModule) -> None:
        dtype = getattr(torch, self.session.info.dtype)
        group = sites.group_of(self.aligned.module_map.site_of(fused.name))
        moe_sites = [
            block.site for block in self.manifest.mixtures if sites.group_of(block.site) == group
        ]
        if len(moe_sites) != 1:
            raise UnmeasurableError(f"the engine does not run {fused.name} as routed experts")
        tensors: Tensors = {
            f"{parameter}/{projection.expert}/{projection.role}": tensor.to(dtype)
            for projection in fused.projections
            for parameter, tensor in self.aligned.tensors(projection.name).items()
        }
        self._restored.add(fused.name)
        self.session.call_all(
            substitutes.substitute_experts, key=fused.name, site=moe_sites[0], tensors=tensors
        )


def mean_kl(token_kl: TokenKL, prompts: list[int] | None = None) -> float:
    """Return the mean KL over all tokens of these prompts, or of every prompt."""
    return mean(
        [kl for prompt in (token_kl if prompts is None else prompts) for kl in token_kl[prompt]]
    )
