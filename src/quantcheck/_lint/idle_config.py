"""A quantization config whose targets and ignore list leave it no module."""

from collections.abc import Iterator

from quantcheck._lint.module_map import ModuleMap
from quantcheck._lint.records import Inventory
from quantcheck._schema.problems import Problem


def idle_config_problems(module_map: ModuleMap, inventory: Inventory) -> Iterator[Problem]:
    format = module_map.format
    is_asked = format.is_declared and format.has_targets and not format.has_fp8_cache
    if not is_asked or format.unknown or inventory.schemes or not module_map.units:
        return
    if all(member.choice.layout.is_plain for unit in module_map.units for member in unit.members):
        yield Problem(
            "nothing-quantized",
            f"{format.file} declares {format.methods[0]} quantization, and it applies to no "
            "module. Every weight is stored in 16 bits.",
            "Correct the recipe's targets and ignore list, and quantize again.",
            effect="misload",
        )
