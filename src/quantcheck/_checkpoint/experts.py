"""Routed experts' tensors. Stored one by one, stacked or under older names, they are the same."""

import re
from typing import NamedTuple

# The layer's experts, the expert, the projection, the tensor.
_ONE = re.compile(r"(.+\.experts)\.(\d{1,6})\.([^.]+)\.(.+)")
_STACKED = re.compile(r"(.+\.experts)\.((?:gate_up|gate|up|down)_proj)(.*)")
_STACKED_AS_LINEAR = re.compile(r"(.+moe)\.((?:in|out)put_linear)\.(.+)")
_ROLES = {
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "input_linear": "gate_up_proj",
    "output_linear": "down_proj",
}


class ExpertPart(NamedTuple):
    # The layer's experts, which vLLM builds as one module.
    unit: str
    # None if the tensor has a slice for each.
    expert: int | None
    role: str
    module: str
    leaf: str


def expert_part(name: str) -> ExpertPart | None:
    if ".experts." in name:
        if it := _ONE.fullmatch(name):
            module = name[: -len(it[4]) - 1]
            return ExpertPart(it[1], int(it[2]), _ROLES.get(it[3], it[3]), module, it[4])
        if it := _STACKED.fullmatch(name):
            return ExpertPart(
                it[1], None, it[2], f"{it[1]}.{it[2]}", it[3].lstrip("._") or "weight"
            )
    elif "put_linear." in name and (it := _STACKED_AS_LINEAR.fullmatch(name)):
        return ExpertPart(f"{it[1]}.experts", None, _ROLES[it[2]], f"{it[1]}.{it[2]}", it[3])
    return None
