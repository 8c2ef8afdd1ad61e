"""The `fp8` method: per tensor, or in blocks as DeepSeek and Qwen publish it."""

from typing import Any, Literal

from pydantic import BaseModel

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import (
    Choice,
    Format,
    Query,
    RejectedError,
    Size,
    UnknownSchemeError,
)
from quantcheck._checkpoint.formats.layouts import NVFP4, PLAIN, Layout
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
    methods = ("fp8", "deepseek_v4_fp8")

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        parsed = _Config.model_validate(config)
        self.exclusion_key = "ignored_layers" if parsed.ignored_layers else "modules_to_not_convert"
        self.exclusions = parsed.ignored_layers or parsed.modules_to_not_convert or []
        self._excluded = ExactList(self.exclusions)
        is_static, block = parsed.activation_scheme == "static", parsed.weight_block_size
        leaves = {name.rpartition(".")[2] for name in checkpoint.tensors}
        # DeepSeek-V4's and Mistral 3's classes take these other names for the scales.
        is_v4 = checkpoint.config.get("model_type") == "deepseek_v4"
        short = "scale" if is_v4 and "weight_scale_inv" not in leaves else None
        if block:
            scale = short or "weight_scale_inv"
            self._layout = Layout("fp8", 8, block=block, scale=scale, activations=FP8)
        else:
            scale = "weight_scale_inv" if "weight_scale_inv" in leaves else "weight_scale"
            single = "activation_scale" if "activation_scale" in leaves else "input_scale"
            self._layout = Layout(
                "fp8",
                8,
                per_tensor=True,
                scale=scale,
                singles=(single,) if is_static else (),
                activations=FP8,
            )
        self._experts = _experts_layout(config, checkpoint, short) or self._layout
        if block and is_static:
            self.reject("block FP8 with static activations", 'Set "activation_scheme": "dynamic".')

    def choose(self, query: Query) -> Choice:
        entry = self._excluded.entry_for(query)
        if entry or query.kind in ("head", "embedding"):
            return Choice(PLAIN, entry)
        return Choice(self._experts if query.kind == "experts" else self._layout)


def _experts_layout(
    config: dict[str, Any], checkpoint: Checkpoint, scale: str | None
) -> Layout | None:
    """The routed experts' layout, if they are in FP4 and not as the rest is."""
    if checkpoint.config.get("model_type") == "deepseek_v4":
        stored_as = checkpoint.config.get("expert_dtype", "fp4")
        if stored_as not in ("fp4", "fp8"):
            raise RejectedError(f'"expert_dtype" is {stored_as!s:.60}, and not fp4 or fp8')
    else:
        stored_as = config.get("store_dtype") or config.get("expert_dtype") or "fp8"
    if stored_as == "fp8":
        return None
    if str(config.get("moe_quant_algo")).upper() == "NVFP4":
        return NVFP4
    if stored_as not in ("fp4", "mxfp4"):
        raise UnknownSchemeError(f"FP8 checkpoints with experts in {stored_as!s:.60}")
    return Layout("fp4", 4, group=32, scale=scale or "weight_scale")
