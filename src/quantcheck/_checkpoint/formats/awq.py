"""AWQ, as AutoAWQ and AutoRound export it."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import (
    Bits,
    Choice,
    Format,
    GroupSize,
    Query,
    RejectedError,
)
from quantcheck._checkpoint.formats.layouts import PLAIN, packed_words
from quantcheck._schema.problems import Release


class _Config(BaseModel):
    bits: Bits = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: bool
    version: str | None = None
    lm_head: bool = False
    modules_to_not_convert: list[str] | None = None


class Awq(Format):
    methods = ("awq", "awq_marlin", "auto_awq")
    exclusion_key = "modules_to_not_convert"

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        self._config = parsed = _Config.model_validate(config)
        if parsed.bits != 4:
            self.reject(f"{parsed.bits}-bit AWQ", "Quantize to 4 bits, or export as GPTQ.")
        if "gemv" in (parsed.version or "").lower():
            raise RejectedError(f'it reads only "version": "gemm", and this is {parsed.version}')
        self._layout = packed_words("awq", parsed.bits, parsed.group_size, parsed.zero_point)
        self.exclusions = parsed.modules_to_not_convert or []

    def choose(self, query: Query) -> Choice:
        if query.kind == "embedding" or (query.kind == "head" and not self._config.lm_head):
            return Choice(PLAIN)
        is_experts = query.kind == "experts"
        if not self.exclusions and not is_experts:
            # With no list, vLLM makes one from the stored dtypes.
            return Choice(self._layout if query.stored_quantized else PLAIN)
        for entry in self.exclusions:
            if entry in query.fused_name or (entry in query.name and not is_experts):
                return Choice(PLAIN, entry)
        return Choice(self._layout)

    def entries_for(self, names: list[str], endings: list[str] | None) -> Any:
        return endings or names
