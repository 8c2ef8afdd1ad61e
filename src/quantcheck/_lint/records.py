"""Lint's results. The rules and the judge import them, so nothing here may reach torch."""

from dataclasses import dataclass, field

from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.ignore_lists import Recipe
from quantcheck._checkpoint.schemes import Scheme
from quantcheck._schema.measurements import Checks
from quantcheck._schema.problems import Problem, Release
from quantcheck._schema.report import Parallel


@dataclass(frozen=True, slots=True)
class Inventory:
    """A checkpoint's tensors, and the quantization scheme of each of its modules."""

    tensors: dict[str, TensorInfo]
    # The config's sizes that Naming goes by.
    sizes: dict[str, int | None]
    # By module, for those that are stored quantized. A layer's experts are one module.
    schemes: dict[str, Scheme]
    # The language model's narrowest scheme. None if the files declare no quantization.
    scheme: Scheme | None
    has_fp8_cache: bool
    recipe: Recipe = field(default_factory=Recipe)
    # By module, for those that vLLM quantizes as it loads them. None if that is not known.
    online: dict[str, Scheme] | None = None


# The inventory of a model whose files were not read.
NO_FILES = Inventory({}, {}, {}, None, has_fp8_cache=False)


@dataclass(frozen=True, slots=True)
class Linted:
    """The problems that lint found, and what it learned of the checkpoint on the way."""

    problems: list[Problem]
    checks: Checks
    release: Release
    inventory: Inventory
    parallel: list[Parallel]
    # The kinds of auxiliary module that it has, such as a vision tower or an MTP head.
    auxiliary_parts: list[str]
    # Why a server would load other files than these, if it would.
    other_weights: str | None = None
    # The reference's inventory, if that is quantized too.
    reference: Inventory | None = None
