"""A model's layers, norms, projections and MoE blocks, found by structure and not by name."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from quantcheck._checkpoint.auxiliary import VISION, auxiliary_part, auxiliary_site
from quantcheck._hooks.adapter import Linear, ModelAdapter
from quantcheck._schema import sites


@dataclass(frozen=True, slots=True)
class Projection:
    module: nn.Module
    linear: Linear
    # One site for each fused part.
    sites: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class MoEBlock:
    """A block of routed experts."""

    module: nn.Module
    router: nn.Module | None
    shared_experts: tuple[nn.Module, ...]
    # Whether `module` is the experts alone, with no block around them that calls the router.
    is_bare: bool = False

    @property
    def experts(self) -> nn.Module:
        return self.module if self.is_bare else self.module.get_submodule("experts")


@dataclass(slots=True)
class ModelStructure:
    """The modules that this rank holds, by site. A fused projection goes by its first site."""

    hidden_size: int
    layers: dict[str, nn.Module] = field(default_factory=dict)
    sublayers: dict[str, nn.Module] = field(default_factory=dict)
    norms: dict[str, nn.Module] = field(default_factory=dict)
    projections: dict[str, Projection] = field(default_factory=dict)
    moe_blocks: dict[str, MoEBlock] = field(default_factory=dict)
    # Whether layers return a second tensor, like a residual, that the next one does not read.
    has_stale_residual: bool = False
    # Whether the first layer is given an empty buffer beside the embedding, for layers to fill.
    has_state_buffer: bool = False
    # By layer: the first and the last of its methods that the model calls.
    layer_methods: dict[str, tuple[str, str]] = field(default_factory=dict)

    def methods_of(self, layer: str) -> tuple[str, str]:
        return self.layer_methods.get(layer, ("forward", "forward"))

    def renamed_to_match(self, known: set[str]) -> "ModelStructure":
        """Return a copy with its blocks named as in another engine's projection sites."""
        own = {site for projection in self.projections.values() for site in projection.sites}
        pairs = ((site, sites.closest_site(site, known - own)) for site in own - known)
        blocks = {sites.parent_of(site): sites.parent_of(other) for site, other in pairs if other}

        def renamed(site: str) -> str:
            block = next((name for name in blocks if sites.is_within(site, name)), None)
            return site if block is None else blocks[block] + site.removeprefix(block)

        return replace(
            self,
            sublayers={renamed(site): module for site, module in self.sublayers.items()},
            norms={renamed(site): module for site, module in self.norms.items()},
            projections={
                renamed(site): replace(projection, sites=tuple(map(renamed, projection.sites)))
                for site, projection in self.projections.items()
            },
            moe_blocks={renamed(site): module for site, module in self.moe_blocks.items()},
        )


def find_structure(adapter: ModelAdapter) -> ModelStructure:
    """Find the language model's modules."""
    structure = ModelStructure(hidden_size=adapter.config.hidden_size)
    found = _find_layers(adapter)
    if found is None:
        return structure
    trunk, layers = found
    for index, layer in enumerate(layers):
        # Another pipeline stage's layer is an empty placeholder here.
        if any(True for _ in layer.children()):
            _add_layer(structure, adapter, str(index), layer)
    children = list(trunk.children())
    norms = [child for child in children if _is_norm(child)]
    if norms and adapter.is_last:
        after = [norm for norm in norms if children.index(norm) > children.index(layers)]
        named = [norm for norm in norms if norm is getattr(trunk, "norm", None)]
        structure.norms[sites.FINAL_NORM] = (named or after or norms[::-1])[0]
    return structure


def find_tower(adapter: ModelAdapter) -> ModelStructure:
    """Find the vision tower's modules. Its layers are its numbered blocks and its connectors."""
    tower, text = (
        ModelStructure(hidden_size=adapter.config.hidden_size),
        set(adapter.text_model.modules()),
    )
    modules = {
        auxiliary_site(name, VISION): module
        for name, module in adapter.whole_model.named_modules()
        if adapter.is_first and auxiliary_part(f"{name}.") == VISION and module not in text
    }
    for site, module in modules.items():
        _add_part(tower, adapter, site, module)
    groups = set(map(sites.group_of, tower.projections))
    for site in filter(groups.__contains__, modules):
        # A module that contains blocks is measured through them.
        if not any(sites.is_within(group, site) for group in groups - {site}):
            tower.layers[site] = modules[site]
    return tower


def expert_count(config: Any) -> int:
    return _setting(
        config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
    )


def experts_per_token(config: Any) -> int:
    return _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 1


def _setting(config: Any, *names: str) -> int:
    return next((int(getattr(config, name)) for name in names if getattr(config, name, None)), 0)


def _add_part(
    structure: ModelStructure, adapter: ModelAdapter, site: str, module: nn.Module
) -> None:
    parent, _, name = site.rpartition(".")
    if linear := adapter.linear(name, module):
        names = tuple(f"{parent}.{part}" for part in linear.parts)
        structure.projections[names[0]] = Projection(module, linear, names)
    elif _is_norm(module):
        structure.norms[site] = module


def _find_layers(adapter: ModelAdapter) -> tuple[nn.Module, nn.ModuleList] | None:
    """Find the decoder layers and their parent.

    Of the lists with `num_hidden_layers` entries, it is the one with the most projections that read
    the residual stream.
    """

    def readers(layers: nn.ModuleList) -> int:
        linears = (adapter.linear(name, module) for name, module in layers.named_modules())
        return sum(
            linear is not None and linear.in_features == adapter.config.hidden_size
            for linear in linears
        )

    lists = [
        (parent, child)
        for parent in adapter.text_model.modules()
        for child in parent.children()
        if isinstance(child, nn.ModuleList) and len(child) == adapter.config.num_hidden_layers
    ]
    return max(lists, key=lambda found: readers(found[1]), default=None)


def _add_layer(
    structure: ModelStructure, adapter: ModelAdapter, index: str, layer: nn.Module
) -> None:
    structure.layers[index] = layer
    for path, module in _walk(layer, index):
        _add_part(structure, adapter, path, module)
        if isinstance(getattr(module, "experts", None), nn.Module):
            structure.moe_blocks[path] = _moe_block(module)
    if isinstance(experts := getattr(layer, "experts", None), nn.Module):
        structure.moe_blocks[index] = MoEBlock(experts, _moe_block(layer).router, (), is_bare=True)
    inner = [*structure.projections, *structure.moe_blocks]
    for name, module in layer.named_children():
        site = f"{index}.{name}"
        if site not in structure.projections and any(
            sites.is_within(inner_site, site) for inner_site in inner
        ):
            structure.sublayers[site] = module


def _moe_block(block: nn.Module) -> MoEBlock:
    children = dict(block.named_children())
    shared = tuple(child for name, child in children.items() if "shared" in name)
    return MoEBlock(block, children.get("gate") or children.get("router"), shared)


def _walk(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    """List every module below, once, except inside routed experts: those are probed whole."""
    found: dict[nn.Module, str] = {}
    queue = [(path, module)]
    for parent_path, parent in queue:
        for name, child in parent.named_children():
            if name != "experts" and child not in found:
                found[child] = f"{parent_path}.{name}"
                queue.append((found[child], child))
    return [(child_path, child) for child, child_path in found.items()]


def _is_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return "Norm" in type(module).__name__ and isinstance(weight, Tensor) and weight.ndim == 1
