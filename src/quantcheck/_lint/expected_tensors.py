"""The tensors that an architecture has before it is quantized."""

from dataclasses import dataclass, field

from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.experts import expert_part

Shape = tuple[int, ...]


@dataclass(slots=True)
class Experts:
    """One layer's routed experts."""

    name: str
    count: int = 0
    # projection: (outputs, inputs)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(slots=True)
class ExpectedTensors:
    """An architecture's tensors and their shapes, by canonical name."""

    # The name as it is usually stored, and the shape. Routed experts are not here.
    tensors: dict[str, tuple[str, Shape]] = field(default_factory=dict)
    experts: dict[str, Experts] = field(default_factory=dict)
    # Tied to another tensor, so stored or not.
    optional: set[str] = field(default_factory=set)
    # Buffers that the model computes, and has no place to load.
    unsaved: set[str] = field(default_factory=set)
    # Patterns of stored names that loaders ignore.
    tolerated: list[str] = field(default_factory=list)
    # A stored module's name in the model that transformers loads, where the two differ.
    module_names: dict[str, str] = field(default_factory=dict)
    # vLLM's model class is known to have just these, so an unexpected tensor is sure to stop it.
    is_exact: bool = False


def from_shapes(shapes: dict[str, Shape], hidden_size: int | None) -> ExpectedTensors:
    """Sort tensors' shapes into plain tensors and routed experts."""
    expected_tensors = ExpectedTensors()

    def experts(name: str) -> Experts:
        return expected_tensors.experts.setdefault(canonical(name), Experts(name))

    parts = {name: expert_part(name) for name in shapes}
    gated = {part.fused_name for part in parts.values() if part and part.role.startswith("gate")}
    for name, shape in shapes.items():
        if (part := parts[name]) is None:
            expected_tensors.tensors[canonical(name)] = (name, shape)
        elif part.expert is not None:
            layer = experts(part.fused_name)
            layer.count = max(layer.count, part.expert + 1)
            if part.leaf == "weight" and len(shape) == 2:
                layer.sizes[part.role] = (shape[0], shape[1])
        elif part.role == "down_proj" and len(shape) == 3:
            layer = experts(part.fused_name)
            # Some models store it transposed.
            layer.count, wide, narrow = shape
            if narrow == hidden_size:
                wide, narrow = narrow, wide
            layer.sizes = {"gate_proj": (narrow, wide)} if part.fused_name in gated else {}
            layer.sizes |= {"up_proj": (narrow, wide), "down_proj": (wide, narrow)}
    return expected_tensors
