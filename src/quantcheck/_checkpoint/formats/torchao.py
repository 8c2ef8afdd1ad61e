"""torchao, as transformers saves it in safetensors."""

from typing import Any

from pydantic import BaseModel, Field

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import Choice, Format, Query, UnknownSchemeError
from quantcheck._checkpoint.formats.layouts import PLAIN, Layout
from quantcheck._checkpoint.formats.patterns import Patterns, marked
from quantcheck._checkpoint.fusion import fused_name
from quantcheck._checkpoint.schemes import FP8, Numbers
from quantcheck._schema.problems import Release

# By the name of its config class: the weights' packing, and the activations.
_KINDS: dict[str, tuple[Any, Numbers]] = {
    "Float8WeightOnlyConfig": ("fp8", Numbers()),
    "Float8DynamicActivationFloat8WeightConfig": ("fp8", FP8),
    "Int8WeightOnlyConfig": ("int8", Numbers()),
    "Int8DynamicActivationInt8WeightConfig": ("int8", Numbers("int", 8)),
}
_DEFAULT = "_default"


class _Object(BaseModel):
    """A serialized torchao object: its class's name and its fields."""

    name: str = Field(alias="_type")
    data: dict[str, Any] = Field(alias="_data")


class _Types(BaseModel, extra="forbid"):
    default: _Object


class _Config(BaseModel):
    quant_type: _Types
    modules_to_not_convert: list[str] | None = None


class _ByModule(BaseModel):
    module_fqn_to_config: dict[str, _Object | None] | None = None
    fqn_to_config: dict[str, _Object | None] | None = None


class TorchAo(Format):
    methods = ("torchao",)
    exclusion_key = "modules_to_not_convert"

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        parsed = _Config.model_validate(config)
        self.exclusions, whole = parsed.modules_to_not_convert or [], parsed.quant_type.default
        listed: dict[str, _Object | None] = {_DEFAULT: whole}
        if whole.name.endswith("FqnToConfig"):
            by_module = _ByModule.model_validate(whole.data)
            listed = by_module.module_fqn_to_config or by_module.fqn_to_config or {}
        self._layouts = {
            name: _layout(module_config) if module_config else PLAIN
            for name, module_config in listed.items()
        }
        # A pattern must match the whole name.
        self._patterns = Patterns(
            {entry: f"(?:{pattern})$" for entry, pattern in marked(listed).items()}
        )

    def choose(self, query: Query) -> Choice:
        if query.kind in ("head", "embedding", "experts"):
            why = "its torchao method is for dense projections alone"
            return Choice(PLAIN, advice=(why, f"Quantize again with {query.fused_name} left out."))
        name = query.fused_name
        for entry in self.exclusions:
            if entry and f".{entry}." in f".{name}.":
                return Choice(PLAIN, entry)
        key = name if name in self._layouts else self._patterns.first(name)
        return Choice(self._layouts.get(key or _DEFAULT, PLAIN))

    def entries_for(self, names: list[str], endings: list[str] | None) -> Any:
        """Both spellings: vLLM looks for the fused module's name, and transformers each shard's."""
        entries = endings or names
        return list(dict.fromkeys([*entries, *map(fused_name, entries)]))


def _layout(config: _Object) -> Layout:
    declared = config.data.get("granularity")
    # Of two, the first is the activations'.
    declared = declared[-1] if isinstance(declared, list) and declared else declared
    granularity = _Object.model_validate(declared).name if declared else "PerTensor"
    is_plain = granularity in ("PerRow", "PerTensor") and not config.data.get("group_size")
    if config.name not in _KINDS or not is_plain:
        raise UnknownSchemeError(f"torchao's {config.name:.60}, {granularity:.60}")
    packing, activations = _KINDS[config.name]
    return Layout(
        packing,
        8,
        per_tensor=granularity == "PerTensor" and (bool(declared) or activations == FP8),
        codes="_weight_qdata",
        scale="_weight_scale",
        spares=("_weight_zero_point",),
        activations=activations,
    )
