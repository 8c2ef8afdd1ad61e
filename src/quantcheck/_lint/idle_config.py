"""A quantization config whose targets and ignore list leave it no module."""

from collections.abc import Iterator

from quantcheck._lint.inventory import Inventory
from quantcheck._lint.survey import Survey
from quantcheck._schema.problems import Problem


def idle_config_problems(survey: Survey, inventory: Inventory) -> Iterator[Problem]:
    format = survey.format
    is_asked = format.is_declared and format.has_targets and not format.has_fp8_cache
    if not is_asked or format.unknown or inventory.schemes or not survey.units:
        return
    if all(member.choice.layout.is_plain for unit in survey.units for member in unit.members):
        yield Problem(
            "nothing-quantized",
            f"{format.file} declares {format.methods[0]} quantization, and it applies to no "
            "module. Every weight is stored in 16 bits.",
            "Correct the recipe's targets and ignore list, and quantize again.",
            effect="misload",
        )
