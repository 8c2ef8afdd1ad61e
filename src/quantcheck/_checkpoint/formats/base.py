"""What every format answers: how vLLM will build each module."""

import json
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.layouts import PLAIN, Layout
from quantcheck._schema.problems import EVERYWHERE, Problem, Release, Scope

Kind = Literal["linear", "experts", "router", "head", "embedding", "tower"]
Bits = Annotated[int, Field(ge=1, le=32)]
Size = Annotated[int, Field(ge=1, le=2**31)]
GroupSize = Annotated[int, Field(ge=-1, le=2**31)]
_LONGEST_LIST = 1500


class RejectedError(Exception):
    """vLLM could not use this config either."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(reason)
        self.fix = fix


class UnknownSchemeError(Exception):
    """A known format, with a scheme that lint has no rules for."""


class Query(NamedTuple):
    # As the checkpoint spells it.
    name: str
    # The module that vLLM fuses it into, or a layer's `experts`, or its own name again.
    unit: str
    kind: Kind
    stored_quantized: bool


class Choice(NamedTuple):
    layout: Layout
    # The config's entry that keeps the module unquantized, if there is one.
    entry: str | None = None
    # If something else keeps it so: why, and the fix.
    advice: tuple[str, str] | None = None


class Format:
    """By itself, a checkpoint that declares no quantization."""

    # Its `quant_method`, and the other names that `--quantization` has for it.
    methods: ClassVar[tuple[str, ...]] = ("none",)
    # The key that lists what stays unquantized.
    exclusion_key = ""
    # vLLM takes the method from the config, whatever `--quantization` says.
    overrides_flag = False
    # If not, the config holds only rotations, sparsity or a KV-cache scheme.
    has_targets = True
    # Why the format went unchecked, if it did.
    unknown: str | None = None

    def __init__(self, file: str) -> None:
        self.file = file
        self.problems: list[Problem] = []
        self.exclusions: list[str] = []
        self.has_fp8_cache = self.has_cache_scales = False
        # The names of rotations that are stored beside projections, and whether any runs there.
        self.transforms: tuple[str, ...] = ()
        self.transforms_at_run_time = False
        self.reorders_inputs = False
        # GPTQ's packing stores each zero point less this.
        self.zero_point_offset = 1

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        """Raises pydantic's ValidationError, RejectedError or UnknownSchemeError."""

    def choose(self, query: Query) -> Choice:
        return Choice(PLAIN)

    @property
    def is_declared(self) -> bool:
        return type(self) is not Format

    def flag_problems(self, method: str) -> list[Problem]:
        """For a `--quantization` that is known not to convert other formats."""
        if self.overrides_flag or method in self.methods:
            return []
        message = f"--quantization {method} contradicts {self.file}, which says {self.methods[0]}."
        fix = "Serve without --quantization."
        return [Problem("config-rejected", message, fix, effect="likely-crash")]

    def has_online_rotation(self, projection: str) -> bool:
        return False

    def entries_for(self, names: list[str], endings: list[str] | None) -> Any:
        """Exclusions for these modules. `endings` names just them too, where such a list exists."""
        return names

    def exclusion_advice(self, names: list[str], endings: list[str] | None) -> str:
        """To follow a verb such as "Add"."""
        entries = json.dumps(self.entries_for(names, endings), ensure_ascii=False)
        if len(entries) > _LONGEST_LIST:
            entries = "each of the report's evidence.modules, in this form: " + json.dumps(
                self.entries_for(names[:2], None), ensure_ascii=False
            )
        return f'to "{self.exclusion_key}" in {self.file}: {entries}'

    def reject(self, why: str, fix: str, scope: Scope = EVERYWHERE) -> None:
        message = f"vLLM refuses {why} in {self.file}."
        problem = Problem("config-rejected", message, fix, effect="crash", scope=scope)
        self.problems.append(problem)


class Unknown(Format):
    def __init__(self, file: str, why: str) -> None:
        super().__init__(file)
        self.unknown = why
