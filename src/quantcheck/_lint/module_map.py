"""The stored tensors, sorted into the modules that vLLM will build."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

from quantcheck._checkpoint.auxiliary import (
    MTP_HEAD,
    SPEECH,
    auxiliary_part,
    auxiliary_site,
    canonical,
)
from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Choice, Format, Kind, Query
from quantcheck._checkpoint.formats.layouts import (
    PLAIN,
    is_stored_quantized,
    stored_codes,
    stored_sizes,
)
from quantcheck._checkpoint.fusion import FUSED_INTO, ROUTERS, SHARD_ORDER
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.naming import Naming, layers_prefix
from quantcheck._lint.expected_tensors import ExpectedTensors
from quantcheck._lint.problems import natural_order
from quantcheck._schema import sites

# vLLM leaves these out unless it is asked for them.
_NEVER_LOADED = (SPEECH, MTP_HEAD)
_MTP_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
# What vLLM may call a tower's projections, by their stored names.
_FUSED_IN_TOWERS = FUSED_INTO | {"qkv": "qkv_proj"}
# An MTP head's copies of the model's own tables, which vLLM shares in their place.
_SHARED_WITH_MTP = ("embed_tokens", "head", "output")
# vLLM's name for the language model inside a wrapper, by the checkpoint's.
_RESPELLINGS = {
    "model.language_model.": "language_model.model.",
    "language_model.model.": "model.language_model.",
    "thinker.model.": "language_model.model.",
    "thinker.": "",
    "model.vis": "vis",
    "model.audio": "audio",
    "model.multi_modal": "multi_modal",
    "vis": "model.vis",
    "audio": "model.audio",
    "multi_modal": "model.multi_modal",
    "language_model.lm_head": "lm_head",
    "lm_head": "language_model.lm_head",
}


@dataclass(slots=True)
class CheckpointProjection:
    """A stored projection, as one part of a FusedModule."""

    name: str
    # By the last part of their name, such as `weight_scale`.
    tensors: dict[str, TensorInfo]
    # The last part of its name, with an expert's `w1` read as `gate_proj`.
    role: str
    is_quantized: bool = False
    choice: Choice = field(default=Choice(PLAIN))
    # (outputs, inputs)
    sizes: tuple[int, int] | None = None
    expert: int | None = None


@dataclass(slots=True)
class FusedModule:
    """What vLLM builds as one module: a projection, fused ones, or all of a layer's experts."""

    name: str
    kind: Kind
    projections: list[CheckpointProjection] = field(default_factory=list)
    # Each tensor has a slice for every expert.
    is_stacked: bool = False

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def listed_names(self) -> list[str]:
        """The names that an ignore list has for this module."""
        return (
            [self.name]
            if self.kind == "experts"
            else [projection.name for projection in self.projections]
        )


class ModuleMap:
    """A checkpoint's tensors, grouped into the fused modules that vLLM builds.

    With `of_mtp_head`, it has the MTP head's modules in place of the model's.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        format: Format,
        expected_tensors: ExpectedTensors | None,
        *,
        of_mtp_head: bool = False,
    ) -> None:
        self._of_mtp_head = of_mtp_head
        self.checkpoint, self.format, self.expected_tensors = checkpoint, format, expected_tensors
        self.layers = layers_prefix(checkpoint) + "."
        depth = checkpoint.size("num_hidden_layers") or 0
        mtp_depth = max(checkpoint.size(key) or 0 for key in _MTP_LAYER_KEYS)
        self._mtp_layers = tuple(f"{self.layers}{depth + n}." for n in range(min(mtp_depth, 16)))
        self.fused_modules: list[FusedModule] = []
        # What is not a projection, by whole name.
        self.others: dict[str, TensorInfo] = {}
        self.auxiliary_parts: set[str] = set()
        self._group_tensors()
        for fused in self.fused_modules:
            self._describe(fused)

    def part_of(self, name: str) -> str | None:
        """The auxiliary part that a name is in, such as the vision tower, or None."""
        return MTP_HEAD if name.startswith(self._mtp_layers) else auxiliary_part(name)

    def is_loaded(self, name: str) -> bool:
        part = self.part_of(name)
        return part == MTP_HEAD if self._of_mtp_head else part not in _NEVER_LOADED

    def site_of(self, module: str) -> str:
        if part := self.part_of(module):
            return auxiliary_site(module, part)
        return self._ends.get(module) or module.removeprefix(self.layers)

    def forward_order(self, module: str) -> tuple[tuple[float, float], int, list[str]]:
        """A key that sorts modules in the order of the forward pass."""
        shard = 0 if ".experts." in module else SHARD_ORDER.get(module.rpartition(".")[2], 0)
        return sites.forward_order(self.site_of(module)), shard, natural_order(module)

    def endings(self, names: list[str]) -> list[str] | None:
        """Paths within a layer that name these modules and no others, if there are such."""
        paths = {self._path(name) for name in names}
        everywhere = {name for name in self._listed_names if name.endswith(tuple(paths))}
        return sorted(paths) if everywhere == set(names) and len(paths) < len(names) else None

    def exclusion_advice(self, fused_modules: list[FusedModule]) -> str:
        """The end of a fix that says how to put these modules on the ignore list."""
        names = [name for fused in fused_modules for name in fused.listed_names]
        return self.format.exclusion_advice(names, self.endings(names))

    @cached_property
    def naming(self) -> Naming:
        """The Naming of the embedding, final norm and lm_head. It is built without the experts."""
        tensors = {
            k: tensor for k, tensor in self.checkpoint.tensors.items() if ".experts." not in k
        }
        return Naming(
            Checkpoint("", self.checkpoint.folder, None, None, self.checkpoint.config, tensors)
        )

    @cached_property
    def auxiliary_tensors(self) -> set[str]:
        """The canonical names of the tensors outside the language model."""
        return {canonical(name) for name in self.checkpoint.tensors if auxiliary_part(name)}

    @cached_property
    def _ends(self) -> dict[str, str]:
        return {
            self.naming.module(site): site
            for site in (sites.FINAL_NORM, sites.LM_HEAD, sites.EMBEDDING)
        }

    @cached_property
    def _listed_names(self) -> list[str]:
        return [name for fused in self.fused_modules for name in fused.listed_names]

    def _path(self, name: str) -> str:
        is_in_layer = name.startswith(self.layers) and not self._of_mtp_head
        return name.removeprefix(self.layers).partition(".")[2] if is_in_layer else name

    def _group_tensors(self) -> None:
        fused_modules: dict[str, FusedModule] = {}
        expert_projections: dict[str, CheckpointProjection] = {}
        modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, tensor in self.checkpoint.tensors.items():
            if part := self.part_of(name):
                self.auxiliary_parts.add(part)
            if part != MTP_HEAD if self._of_mtp_head else part in _NEVER_LOADED:
                continue
            if (found := expert_part(name)) is None:
                module, _, leaf = name.rpartition(".")
                modules[module][leaf] = tensor
                continue
            owner, expert, role, module, leaf = found
            if module not in expert_projections:
                expert_projections[module] = CheckpointProjection(module, {}, role, expert=expert)
                if owner not in fused_modules:
                    fused_modules[owner] = FusedModule(owner, "experts", is_stacked=expert is None)
                fused_modules[owner].projections.append(expert_projections[module])
            expert_projections[module].tensors[leaf] = tensor
        for module, tensors in modules.items():
            parent, _, role = module.rpartition(".")
            kind = self._kind(module, tensors)
            if kind is None:
                self.others |= {
                    f"{module}.{leaf}".lstrip("."): tensor for leaf, tensor in tensors.items()
                }
                continue
            owner = (
                f"{parent}.{FUSED_INTO[role]}"
                if kind == "linear" and role in FUSED_INTO
                else module
            )
            fused_modules.setdefault(owner, FusedModule(owner, kind)).projections.append(
                CheckpointProjection(module, tensors, role)
            )
        self.fused_modules = sorted(
            fused_modules.values(), key=lambda fused: natural_order(fused.name)
        )

    def _kind(self, module: str, tensors: dict[str, TensorInfo]) -> Kind | None:
        codes = stored_codes(tensors)
        if not (len(codes[1].shape) == 2 if codes else is_stored_quantized(tensors)):
            return None
        if (
            self.expected_tensors
            and canonical(f"{module}.weight") not in self.expected_tensors.tensors
        ):
            return None
        if self._of_mtp_head:
            if module.endswith(_SHARED_WITH_MTP):
                return None
        elif auxiliary_part(module):
            return "tower"
        if self._of_mtp_head or module.startswith(self.layers):
            is_router = module.removesuffix(".layer").rpartition(".")[2] in ROUTERS
            return "router" if is_router else "linear"
        kinds: dict[str | None, Kind] = {sites.LM_HEAD: "head", sites.EMBEDDING: "embedding"}
        return kinds.get(self._ends.get(module), "tower")

    def _describe(self, fused: FusedModule) -> None:
        """Fill in how each projection is stored, how the config declares it, and its sizes."""
        fused.projections.sort(
            key=lambda projection: (projection.expert or 0, SHARD_ORDER.get(projection.role, 0))
        )
        for projection in fused.projections:
            projection.is_quantized = is_stored_quantized(projection.tensors)
        is_quantized = any(projection.is_quantized for projection in fused.projections)
        # Experts of one role are built alike, so the first stands for the rest.
        firsts: dict[str, CheckpointProjection] = {}
        for projection in fused.projections:
            first = firsts.setdefault(projection.role, projection)
            if first is projection:
                projection.choice = self._choose(fused, projection, is_quantized)
                projection.sizes = self._sizes(fused, projection)
            else:
                projection.choice, projection.sizes = first.choice, first.sizes

    def _choose(
        self, fused: FusedModule, projection: CheckpointProjection, is_quantized: bool
    ) -> Choice:
        """A projection's declared layout. Any name that vLLM maps counts, if it fits the files."""
        name = projection.name
        if fused.kind == "experts":
            last = (
                projection.role.replace("_up", "") if fused.is_stacked else name.rpartition(".")[2]
            )
            name = f"{fused.name}.0.{last}"
        choices, fused_names = [], [fused.name]
        if fused.kind == "tower" and (fused_role := _FUSED_IN_TOWERS.get(projection.role)):
            fused_names.append(f"{name.rpartition('.')[0]}.{fused_role}")
        for (old, new), fused_name in product([("", ""), *_RESPELLINGS.items()], fused_names):
            if name.startswith(old):
                names = (new + stored.removeprefix(old) for stored in (name, fused_name))
                query = Query(next(names), next(names), fused.kind, is_quantized)
                choices.append(self.format.choose(query))
                if choices[-1].layout.is_plain != projection.is_quantized:
                    return choices[-1]
        return choices[0]

    def _sizes(
        self, fused: FusedModule, projection: CheckpointProjection
    ) -> tuple[int, int] | None:
        if self.expected_tensors is None:
            return stored_sizes(projection.choice.layout, projection.tensors)
        if fused.kind == "experts":
            experts = self.expected_tensors.experts.get(canonical(fused.name))
            return experts.sizes.get(projection.role.replace("_up", "")) if experts else None
        shape = self.expected_tensors.tensors[canonical(f"{projection.name}.weight")][1]
        if len(shape) != 2:
            return None
        # GPT-2 keeps its weights transposed, and quantizers transpose them back.
        transposed = (shape[1], shape[0])
        may_be_transposed = projection.role.startswith("c_") and projection.is_quantized
        is_transposed = (
            may_be_transposed
            and stored_sizes(projection.choice.layout, projection.tensors) == transposed
        )
        return transposed if is_transposed else (shape[0], shape[1])
