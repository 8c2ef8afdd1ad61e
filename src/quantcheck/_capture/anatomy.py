"""A model's parts, found by structure."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from quantcheck._capture.host import Host, Linear
from quantcheck._schema import sites


@dataclass(frozen=True, slots=True)
class Projection:
    module: nn.Module
    linear: Linear
    # One site for each fused part.
    sites: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Mixture:
    """A block of routed experts."""

    module: nn.Module
    router: nn.Module | None
    shared_experts: tuple[nn.Module, ...]


@dataclass(slots=True)
class Anatomy:
    """The parts that this rank holds, by site. `projections` goes by each one's first site."""

    width: int
    layers: dict[str, nn.Module] = field(default_factory=dict)
    sublayers: dict[str, nn.Module] = field(default_factory=dict)
    norms: dict[str, nn.Module] = field(default_factory=dict)
    projections: dict[str, Projection] = field(default_factory=dict)
    mixtures: dict[str, Mixture] = field(default_factory=dict)


def find_anatomy(host: Host) -> Anatomy:
    anatomy = Anatomy(width=host.config.hidden_size)
    found = _find_layers(host)
    if found is None:
        return anatomy
    trunk, layers = found
    for index, layer in enumerate(layers):
        # Another pipeline stage's layer is an empty placeholder here.
        if any(True for _ in layer.children()):
            _add_layer(anatomy, host, str(index), layer)
    children = list(trunk.children())
    norms = [child for child in children if _is_norm(child)]
    if norms and host.is_last:
        after = [norm for norm in norms if children.index(norm) > children.index(layers)]
        anatomy.norms[sites.FINAL_NORM] = (after or norms[::-1])[0]
    return anatomy


def _find_layers(host: Host) -> tuple[nn.Module, nn.ModuleList] | None:
    """The list that is as long as the model is deep, and has most readers of the stream."""

    def readers(layers: nn.ModuleList) -> int:
        linears = (host.linear(name, module) for name, module in layers.named_modules())
        return sum(it is not None and it.in_features == host.config.hidden_size for it in linears)

    lists = [
        (parent, child)
        for parent in host.text_model.modules()
        for child in parent.children()
        if isinstance(child, nn.ModuleList) and len(child) == host.config.num_hidden_layers
    ]
    return max(lists, key=lambda found: readers(found[1]), default=None)


def _add_layer(anatomy: Anatomy, host: Host, index: str, layer: nn.Module) -> None:
    anatomy.layers[index] = layer
    for path, module in _walk(layer, index):
        parent, _, name = path.rpartition(".")
        if linear := host.linear(name, module):
            names = tuple(f"{parent}.{part}" for part in linear.parts)
            anatomy.projections[names[0]] = Projection(module, linear, names)
        elif _is_norm(module):
            anatomy.norms[path] = module
        elif isinstance(getattr(module, "experts", None), nn.Module):
            children = dict(module.named_children())
            router = children.get("gate") or children.get("router")
            shared = tuple(child for key, child in children.items() if "shared" in key)
            anatomy.mixtures[path] = Mixture(module, router, shared)
    inner = [*anatomy.projections, *anatomy.mixtures]
    for name, module in layer.named_children():
        site = f"{index}.{name}"
        if site not in anatomy.projections and any(sites.is_within(it, site) for it in inner):
            anatomy.sublayers[site] = module


def _walk(module: nn.Module, path: str) -> list[tuple[str, nn.Module]]:
    """Every module below, once, except inside routed experts: those are probed whole."""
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
