"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound export it."""

import json
import re
from typing import Any

from pydantic import BaseModel

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Bits, Choice, Format, GroupSize, Query
from quantcheck._checkpoint.formats.layouts import PLAIN, packed_words
from quantcheck._checkpoint.formats.patterns import Patterns
from quantcheck._checkpoint.fusion import fused_name
from quantcheck._schema.problems import Problem, Release, Scope

_LIST = "modules_in_block_to_quantize"
# Marlin became the only GPTQ path.
_MARLIN_ONLY = Scope(since=(0, 22))
_NO_ACTIVATION_ORDER = Scope(since=(0, 30))
_EXPERTS_HONOUR_THE_LIST = (0, 35)
_IN_BLOCK = re.compile(r".*?\.\d+\.(.+)\.qweight")


class _Override(BaseModel):
    bits: Bits | None = None
    group_size: GroupSize | None = None
    desc_act: bool | None = None
    sym: bool | None = None


class _Config(BaseModel):
    bits: Bits
    group_size: GroupSize
    desc_act: bool
    sym: bool
    lm_head: bool = False
    dynamic: dict[str, _Override | bool | None] | None = None
    modules_in_block_to_quantize: list[str | list[str]] | None = None


class Gptq(Format):
    methods = ("gptq", "gptq_marlin", "auto_gptq")
    exclusion_key = "dynamic"

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        self._config = parsed = _Config.model_validate(config)
        self.zero_point_offset = int("v2" not in str(config.get("checkpoint_format")))
        self._lists_experts = release >= _EXPERTS_HONOUR_THE_LIST
        listed = parsed.modules_in_block_to_quantize or []
        self._listed = [
            name for part in listed for name in ([part] if isinstance(part, str) else part)
        ]
        self._patterns = Patterns({entry: _pattern(entry) for entry in parsed.dynamic or ()})
        self._rules: dict[str, _Config] = {}
        for entry, override in (parsed.dynamic or {}).items():
            changes = (
                override.model_dump(exclude_none=True) if isinstance(override, _Override) else {}
            )
            self._rules[entry] = parsed.model_copy(update=changes)
        for settings in (
            parsed,
            *(rule for entry, rule in self._rules.items() if not entry.startswith("-:")),
        ):
            self._check(settings)
        if "thinker_config" in checkpoint.config:
            self._check_fused_names(checkpoint)

    def choose(self, query: Query) -> Choice:
        if query.kind == "embedding" or (query.kind == "head" and not self._config.lm_head):
            return Choice(PLAIN)
        # vLLM holds these rules to the fused name alone.
        entry = self._patterns.first(query.fused_name)
        if entry and entry.startswith("-:"):
            return Choice(PLAIN, entry)
        settings = self._config if entry is None else self._rules[entry]
        if not self._is_listed(query):
            return Choice(PLAIN)
        return Choice(packed_words("gptq", settings.bits, settings.group_size, not settings.sym))

    def entries_for(self, names: list[str], endings: list[str] | None) -> Any:
        prefix = ".*" if endings else ""
        return {f"-:{prefix}{re.escape(fused_name(name))}$": {} for name in endings or names}

    def _is_listed(self, query: Query) -> bool:
        """Whether `modules_in_block_to_quantize`, or vLLM's default for it, covers a module."""
        if query.kind == "experts":
            names_experts = not self._listed or any("experts" in entry for entry in self._listed)
            if not (self._lists_experts and names_experts):
                return True
            return query.stored_quantized
        if not self._listed:
            # With no list, vLLM makes one from the stored dtypes.
            return query.stored_quantized
        return any(entry in query.name for entry in self._listed)

    def _check(self, settings: _Config) -> None:
        if settings.bits not in (4, 8) or not settings.sym:
            kind = f"{'' if settings.sym else 'a'}symmetric {settings.bits}-bit GPTQ"
            self.reject(kind, "Quantize with sym=True, to 4 or 8 bits.", _MARLIN_ONLY)
        if settings.group_size not in (-1, 32, 64, 128):
            fix = "Quantize with a group size of 32, 64 or 128."
            self.reject(f"a GPTQ group size of {settings.group_size}", fix, _MARLIN_ONLY)
        self.reorders_inputs |= bool(settings.desc_act)
        if settings.desc_act and settings.group_size != -1:
            fix = "Quantize with desc_act=False, or with a static activation order."
            self.reject('"desc_act": true', fix, _NO_ACTIVATION_ORDER)

    def _check_fused_names(self, checkpoint: Checkpoint) -> None:
        """Require fused names in the module list of a doubly nested model.

        One vLLM release could not match such a model's stored names to its own.
        """
        matches = (_IN_BLOCK.match(name) for name in checkpoint.tensors if ".experts." not in name)
        paths = {match[1] for match in matches if match}
        wanted = sorted(paths | set(map(fused_name, paths)))
        if absent := [name for name in wanted if not any(entry in name for entry in self._listed)]:
            message = (
                f"vLLM needs {_LIST} for a model that is nested like this one, with its own fused "
                f"names. {self.file} lacks {', '.join(absent[:6])}."
            )
            fix = f'Set "{_LIST}": {json.dumps(wanted)} in the quantization config.'
            scope = Scope(until=(0, 11))
            self.problems.append(Problem("module-list", message, fix, effect="crash", scope=scope))


def _pattern(entry: str) -> str:
    return entry[2:] if entry.startswith(("-:", "+:")) else entry
