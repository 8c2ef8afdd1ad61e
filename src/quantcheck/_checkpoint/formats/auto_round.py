"""AutoRound's own format."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import (
    Bits,
    Choice,
    Format,
    GroupSize,
    Query,
    UnknownSchemeError,
)
from quantcheck._checkpoint.formats.layouts import PLAIN, packed_words
from quantcheck._checkpoint.formats.patterns import Patterns, is_pattern
from quantcheck._checkpoint.schemes import Numbers
from quantcheck._schema.problems import Release, Scope

_REGEX_CHARACTERS = frozenset(r"*+?^$()[]{}|\\")


class _Override(BaseModel):
    bits: Bits | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    act_bits: Bits | None = None


class _Config(BaseModel):
    bits: Bits
    group_size: GroupSize
    sym: bool
    act_bits: Bits | None = None
    packing_format: str = "auto_round:auto_gptq"
    block_name_to_quantize: str | list[str] | None = None
    extra_config: dict[str, _Override] | None = None


class AutoRound(Format):
    methods = ("auto-round", "inc")
    overrides_flag = True
    exclusion_key = "extra_config"

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        if config.get("data_type", "int") != "int":
            raise UnknownSchemeError(f"AutoRound's data type {config['data_type']!s:.60}")
        self._config = parsed = _Config.model_validate(config)
        self._is_awq = "awq" in parsed.packing_format
        blocks = parsed.block_name_to_quantize or []
        self._blocks = tuple(blocks.split(",") if isinstance(blocks, str) else blocks)
        self._extra = parsed.extra_config or {}
        self.exclusions = [
            name for name, override in self._extra.items() if (override.bits or 0) >= 16
        ]
        # vLLM passes over a key that only looks like a pattern.
        likely = (key for key in self._extra if not _REGEX_CHARACTERS.isdisjoint(key))
        self._patterns = Patterns({key: key for key in likely if is_pattern(key)}, anywhere=True)
        if not (parsed.sym or self._is_awq) and parsed.bits in (4, 8):
            fix = "Quantize with sym=True, or export with format auto_round:auto_awq."
            self.reject("asymmetric weights in GPTQ's packing", fix, Scope(since=(0, 22)))

    def choose(self, query: Query) -> Choice:
        entry = self._entry(query.fused_name) or self._entry(query.name)
        in_blocks = (
            query.fused_name.startswith(self._blocks) if self._blocks else query.kind != "head"
        )
        if query.kind == "embedding" or not (entry or in_blocks):
            return Choice(PLAIN)
        changes = self._extra[entry].model_dump(exclude_none=True) if entry else {}
        settings = self._config.model_copy(update=changes)
        if settings.bits >= 16:
            return Choice(PLAIN, entry)
        layout = packed_words(
            "awq" if self._is_awq else "gptq", settings.bits, settings.group_size, not settings.sym
        )
        if (settings.act_bits or 16) < 16:
            layout = replace(layout, activations=Numbers("int", settings.act_bits or 16))
        return Choice(layout)

    def entries_for(self, names: list[str], endings: list[str] | None) -> Any:
        return {name: {"bits": 16} for name in names}

    def _entry(self, name: str) -> str | None:
        """The key of `extra_config` that applies to a module: an ending of its name, or a regex."""
        parts = name.split(".")
        for ending in (".".join(parts[start:]) for start in range(len(parts))):
            if ending in self._extra:
                return ending
        return self._patterns.first(name)
