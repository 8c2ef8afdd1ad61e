"""The `fp8` method: per tensor, or in blocks as DeepSeek and Qwen publish it."""

from typing import Any, Literal

from pydantic import BaseModel

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Choice, Format, Query, Size, UnknownSchemeError
from quantcheck._checkpoint.formats.layouts import PLAIN, Layout
from quantcheck._checkpoint.schemes import FP8
from quantcheck._schema.problems import Release


class _Config(BaseModel):
    activation_scheme: Literal["static", "dynamic"]
    weight_block_size: tuple[Size, Size] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


class ExactList:
    """An ignore list of whole names. One expert's entry covers all the experts of its layer."""

    def __init__(self, entries: list[str]) -> None:
        self._entries = {entry: entry for entry in entries}
        for entry in entries:
            layer, experts, _ = entry.partition(".experts.")
            if experts:
                self._entries.setdefault(f"{layer}.experts", entry)

    def entry_for(self, query: Query) -> str | None:
        return self._entries.get(query.fused_name) or self._entries.get(query.name)


class Fp8(Format):
    methods = ("fp8",)

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        if stored_as := config.get("store_dtype") or checkpoint.config.get("expert_dtype"):
            raise UnknownSchemeError(f"FP8 checkpoints with experts in {stored_as!s:.60}")
        parsed = _Config.model_validate(config)
        self.exclusion_key = "ignored_layers" if parsed.ignored_layers else "modules_to_not_convert"
        self.exclusions = parsed.ignored_layers or parsed.modules_to_not_convert or []
        self._excluded = ExactList(self.exclusions)
        is_static, block = parsed.activation_scheme == "static", parsed.weight_block_size
        if block:
            self._layout = Layout("fp8", 8, block=block, scale="weight_scale_inv", activations=FP8)
        else:
            singles = ("input_scale",) if is_static else ()
            self._layout = Layout("fp8", 8, per_tensor=True, singles=singles, activations=FP8)
        if block and is_static:
            self.reject("block FP8 with static activations", 'Set "activation_scheme": "dynamic".')

    def choose(self, query: Query) -> Choice:
        entry = self._excluded.entry_for(query)
        if entry or query.kind in ("head", "embedding"):
            return Choice(PLAIN, entry)
        return Choice(self._layout)
