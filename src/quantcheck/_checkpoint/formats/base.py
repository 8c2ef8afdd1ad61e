"""The interface of a quantization format: how vLLM will build each module."""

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
    """A quantization config that vLLM could not use either."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(reason)
        self.fix = fix


class UnknownSchemeError(Exception):
    """A known format, with a scheme that lint has no rules for."""


class Query(NamedTuple):
    """A module that `Format.choose` is asked about."""

    # The module's name, as the checkpoint spells it.
    name: str
    # The module that vLLM fuses it into, or a layer's `experts`, or its own name again.
    fused_name: str
    kind: Kind
    stored_quantized: bool


class Choice(NamedTuple):
    """The layout that vLLM builds a module with."""

    layout: Layout
    # The config's entry that keeps the module unquantized, if there is one.
    entry: str | None = None
    # If it stays unquantized for another reason: that reason, and the fix.
    advice: tuple[str, str] | None = None


class Format:
    """A quantization format's config. The base class is a checkpoint that declares none."""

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
        # The names of rotations that are stored with projections, and whether any runs online.
        self.transforms: tuple[str, ...] = ()
        self.transforms_at_run_time = False
        self.reorders_inputs = False
        # GPTQ's packing stores each zero point less this.
        self.zero_point_offset = 1

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        """Parse the config. Raises ValidationError, RejectedError or UnknownSchemeError."""

    def choose(self, query: Query) -> Choice:
        """The layout that vLLM gives a module under this config."""
        return Choice(PLAIN)

    @property
    def is_declared(self) -> bool:
        """Whether the checkpoint has a quantization config, readable or not."""
        return type(self) is not Format

    def flag_problems(self, method: str) -> list[Problem]:
        """The problems with serving under `--quantization METHOD`, which converts no format."""
        if self.overrides_flag or method in self.methods:
            return []
        message = f"--quantization {method} contradicts {self.file}, which says {self.methods[0]}."
        fix = "Serve without --quantization."
        return [Problem("config-rejected", message, fix, effect="likely-crash")]

    def has_online_rotation(self, projection: str) -> bool:
        """Whether a transform rotates this projection's inputs or outputs at run time."""
        return False

    def entries_for(self, names: list[str], endings: list[str] | None) -> Any:
        """The config's ignore entries for these modules.

        `endings` is a shorter list of name endings that match just these modules, if one exists.
        """
        return names

    def exclusion_advice(self, names: list[str], endings: list[str] | None) -> str:
        """Where and how to list these modules as ignored, worded to follow "Add"."""
        entries = json.dumps(self.entries_for(names, endings), ensure_ascii=False)
        if len(entries) > _LONGEST_LIST:
            entries = "each of the report's evidence.modules, in this form: " + json.dumps(
                self.entries_for(names[:2], None), ensure_ascii=False
            )
        return f'to "{self.exclusion_key}" in {self.file}: {entries}'

    def reject(self, why: str, fix: str, scope: Scope = EVERYWHERE) -> None:
        """Record that the vLLM releases in `scope` refuse this config."""
        message = f"vLLM refuses {why} in {self.file}."
        problem = Problem("config-rejected", message, fix, effect="crash", scope=scope)
        self.problems.append(problem)


class Unknown(Format):
    """A format that has no reader here, or whose config can't be read."""

    def __init__(self, file: str, why: str) -> None:
        super().__init__(file)
        self.unknown = why
