"""The names of routed experts' tensors: one for each expert, stacked, or as w1, w2 and w3."""

import re
from typing import NamedTuple

# Its groups are the layer's experts, the expert's index, the projection and the tensor.
_PER_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,6})\.([^.]+)\.(.+)")
_STACKED = re.compile(r"(.+\.experts)\.((?:gate_up|gate|up|down)_proj)(.*)")
_STACKED_AS_LINEAR = re.compile(
    r"(.+moe)\.((?:in|out)put_linear|(?<=\.moe\.)(?:gate|up|down)_proj)\.(.+)"
)
ROLES = {
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "input_linear": "gate_up_proj",
    "output_linear": "down_proj",
}


class ExpertPart(NamedTuple):
    """A tensor's place among a layer's experts. `role` is its projection, such as up_proj."""

    # The layer's experts, which vLLM builds as one module.
    fused_name: str
    # None if the tensor is stacked, with a slice for each expert.
    expert: int | None
    role: str
    module: str
    leaf: str


def expert_part(name: str) -> ExpertPart | None:
    """Parse a tensor's name. Returns None if it is not a routed expert's."""
    if ".experts." in name:
        if match := _PER_EXPERT.fullmatch(name):
            experts, index, projection, leaf = match.groups()
            role, module = ROLES.get(projection, projection), name.removesuffix(f".{leaf}")
            return ExpertPart(experts, int(index), role, module, leaf)
        if match := _STACKED.fullmatch(name):
            experts, projection, rest = match.groups()
            leaf = rest.lstrip("._") or "weight"
            return ExpertPart(experts, None, projection, f"{experts}.{projection}", leaf)
    elif "moe." in name and (match := _STACKED_AS_LINEAR.fullmatch(name)):
        block, linear, leaf = match.groups()
        return ExpertPart(
            f"{block}.experts", None, ROLES.get(linear, linear), f"{block}.{linear}", leaf
        )
    return None
