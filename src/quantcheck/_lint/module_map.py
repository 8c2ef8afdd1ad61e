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
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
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
class Member:
    """A stored projection, as one part of a Unit."""

    name: str
    # By their last name.
    tensors: dict[str, TensorInfo]
    # Its own last name, with an expert's `w1` read as `gate_proj`.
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
    members: list[Member] = field(default_factory=list)
    # Each tensor has a slice for every expert.
    is_stacked: bool = False

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def listed_names(self) -> list[str]:
        """What an ignore list calls it."""
        return [self.name] if self.kind == "experts" else [it.name for it in self.members]


class ModuleMap:
    """With `of_mtp_head`, it has the MTP head's modules in place of the model's."""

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
        drafts = max(checkpoint.size(key) or 0 for key in _DRAFT_LAYERS)
        self._draft_layers = tuple(f"{self.layers}{depth + n}." for n in range(min(drafts, 16)))
        self.units: list[FusedModule] = []
        # What is not a projection, by whole name.
        self.others: dict[str, TensorInfo] = {}
        self.side_parts: set[str] = set()
        self._sort()
        for unit in self.units:
            self._describe(unit)

    def part_of(self, name: str) -> str | None:
        return MTP_HEAD if name.startswith(self._draft_layers) else auxiliary_part(name)

    def is_loaded(self, name: str) -> bool:
        part = self.part_of(name)
        return part == MTP_HEAD if self._of_mtp_head else part not in _NEVER_LOADED

    def site_of(self, module: str) -> str:
        if part := self.part_of(module):
            return auxiliary_site(module, part)
        return self._ends.get(module) or module.removeprefix(self.layers)

    def forward_order(self, module: str) -> tuple[tuple[float, float], int, list[str]]:
        shard = SHARD_ORDER.get(module.rpartition(".")[2], 0) * (".experts." not in module)
        return sites.forward_order(self.site_of(module)), shard, natural_order(module)

    def endings(self, names: list[str]) -> list[str] | None:
        """Paths within a layer that name these modules and no others, if there are such."""
        paths = {self._path(name) for name in names}
        everywhere = {it for it in self._listed_names if it.endswith(tuple(paths))}
        return sorted(paths) if everywhere == set(names) and len(paths) < len(names) else None

    def exclusion_advice(self, units: list[FusedModule]) -> str:
        names = [name for unit in units for name in unit.listed_names]
        return self.format.exclusion_advice(names, self.endings(names))

    @cached_property
    def naming(self) -> Naming:
        """For the ends of the model, which no expert bears on."""
        tensors = {k: it for k, it in self.checkpoint.tensors.items() if ".experts." not in k}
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
            self.naming.module(it): it for it in (sites.FINAL_NORM, sites.LM_HEAD, sites.EMBEDDING)
        }

    @cached_property
    def _listed_names(self) -> list[str]:
        return [name for unit in self.units for name in unit.listed_names]

    def _path(self, name: str) -> str:
        is_in_layer = name.startswith(self.layers) and not self._of_mtp_head
        return name.removeprefix(self.layers).partition(".")[2] if is_in_layer else name

    def _sort(self) -> None:
        units: dict[str, FusedModule] = {}
        projections: dict[str, Member] = {}
        modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, tensor in self.checkpoint.tensors.items():
            if part := self.part_of(name):
                self.side_parts.add(part)
            if part != MTP_HEAD if self._of_mtp_head else part in _NEVER_LOADED:
                continue
            if (found := expert_part(name)) is None:
                module, _, leaf = name.rpartition(".")
                modules[module][leaf] = tensor
                continue
            unit, expert, role, module, leaf = found
            if module not in projections:
                projections[module] = Member(module, {}, role, expert=expert)
                if unit not in units:
                    units[unit] = FusedModule(unit, "experts", is_stacked=expert is None)
                units[unit].members.append(projections[module])
            projections[module].tensors[leaf] = tensor
        for module, tensors in modules.items():
            parent, _, role = module.rpartition(".")
            kind = self._kind(module, tensors)
            if kind is None:
                self.others |= {f"{module}.{leaf}".lstrip("."): it for leaf, it in tensors.items()}
                continue
            unit = (
                f"{parent}.{FUSED_INTO[role]}"
                if kind == "linear" and role in FUSED_INTO
                else module
            )
            units.setdefault(unit, FusedModule(unit, kind)).members.append(
                Member(module, tensors, role)
            )
        self.units = sorted(units.values(), key=lambda unit: natural_order(unit.name))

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

    def _describe(self, unit: FusedModule) -> None:
        unit.members.sort(key=lambda it: (it.expert or 0, SHARD_ORDER.get(it.role, 0)))
        for member in unit.members:
            member.is_quantized = is_stored_quantized(member.tensors)
        is_quantized = any(member.is_quantized for member in unit.members)
        # Experts of one role are built alike, so the first speaks for the rest.
        firsts: dict[str, Member] = {}
        for member in unit.members:
            first = firsts.setdefault(member.role, member)
            if first is member:
                member.choice = self._choose(unit, member, is_quantized)
                member.sizes = self._sizes(unit, member)
            else:
                member.choice, member.sizes = first.choice, first.sizes

    def _choose(self, unit: FusedModule, member: Member, is_quantized: bool) -> Choice:
        """A config may use any spelling that vLLM maps, so one that fits the files is believed."""
        name = member.name
        if unit.kind == "experts":
            last = member.role.replace("_up", "") if unit.is_stacked else name.rpartition(".")[2]
            name = f"{unit.name}.0.{last}"
        choices, unit_names = [], [unit.name]
        if unit.kind == "tower" and (fused := _FUSED_IN_TOWERS.get(member.role)):
            unit_names.append(f"{name.rpartition('.')[0]}.{fused}")
        for (old, new), unit_name in product([("", ""), *_RESPELLINGS.items()], unit_names):
            if name.startswith(old):
                names = (new + it.removeprefix(old) for it in (name, unit_name))
                query = Query(next(names), next(names), unit.kind, is_quantized)
                choices.append(self.format.choose(query))
                if choices[-1].layout.is_plain != member.is_quantized:
                    return choices[-1]
        return choices[0]

    def _sizes(self, unit: FusedModule, member: Member) -> tuple[int, int] | None:
        if self.expected_tensors is None:
            return stored_sizes(member.choice.layout, member.tensors)
        if unit.kind == "experts":
            experts = self.expected_tensors.experts.get(canonical(unit.name))
            return experts.sizes.get(member.role.replace("_up", "")) if experts else None
        shape = self.expected_tensors.tensors[canonical(f"{member.name}.weight")][1]
        if len(shape) != 2:
            return None
        # GPT-2 keeps its weights transposed, and quantizers turn them round.
        turned = (shape[1], shape[0])
        may_turn = member.role.startswith("c_") and member.is_quantized
        is_rotated = may_turn and stored_sizes(member.choice.layout, member.tensors) == turned
        return turned if is_rotated else (shape[0], shape[1])
