"""AMD's Quark."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.base import (
    Choice,
    Format,
    GroupSize,
    Query,
    Size,
    UnknownSchemeError,
)
from quantcheck._checkpoint.formats.fp8 import ExactList
from quantcheck._checkpoint.formats.layouts import PLAIN, Layout
from quantcheck._checkpoint.formats.patterns import Patterns, marked
from quantcheck._checkpoint.schemes import Numbers
from quantcheck._schema.problems import Release

_ACTIVATIONS = {
    "fp8_e4m3": Numbers("float", 8),
    "int8": Numbers("int", 8),
    "fp4": Numbers("float", 4),
    "fp6_e2m3": Numbers("float", 6),
    "fp6_e3m2": Numbers("float", 6),
}


class _QuantizationSpec(BaseModel):
    dtype: str
    qscheme: str | None = None
    group_size: GroupSize | None = None
    block_size: tuple[Size, Size] | None = None
    is_dynamic: bool | None = False


# A second entry quantizes the first one's scales.
_Stages = Annotated[
    list[_QuantizationSpec],
    BeforeValidator(lambda value: [value] if isinstance(value, dict) else value or []),
]


class _Scheme(BaseModel):
    weight: _Stages = []
    input_tensors: _Stages = []


class _Export(BaseModel):
    kv_cache_group: list[str]


class _Config(BaseModel):
    export: _Export
    global_quant_config: _Scheme
    layer_quant_config: dict[str, _Scheme] | None = None
    exclude: list[str] | None = None


class Quark(Format):
    methods = ("quark",)
    exclusion_key = "exclude"

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        parsed = _Config.model_validate(config)
        self.exclusions = parsed.exclude or []
        self._excluded = ExactList(self.exclusions)
        self._patterns = Patterns(marked(self.exclusions))
        self.has_fp8_cache = bool(parsed.export.kv_cache_group)
        self._global_layout = _layout(parsed.global_quant_config)
        self._layer_layouts = {
            name: _layout(scheme) for name, scheme in (parsed.layer_quant_config or {}).items()
        }

    def choose(self, query: Query) -> Choice:
        names = (query.fused_name, query.name)
        entry = self._excluded.entry_for(query) or self._patterns.first(*names)
        if entry or query.kind in ("head", "embedding"):
            return Choice(PLAIN, entry)
        own = (
            layout
            for key, layout in self._layer_layouts.items()
            for name in names
            if fnmatchcase(name, key)
        )
        return Choice(next(own, self._global_layout))


def _layout(scheme: _Scheme) -> Layout:
    if not scheme.weight:
        return PLAIN
    weights, inputs = scheme.weight[0], next(iter(scheme.input_tensors), None)
    if inputs and inputs.dtype not in _ACTIVATIONS:
        raise UnknownSchemeError(f"Quark's activations in {inputs.dtype:.60}")
    size = weights.group_size if (weights.group_size or 0) > 0 else None
    is_static = inputs is not None and not inputs.is_dynamic
    activations = Numbers()
    if inputs:
        activations = replace(_ACTIVATIONS[inputs.dtype], group=inputs.group_size, static=is_static)
    shared: dict[str, Any] = {
        "singles": ("input_scale",) if is_static else (),
        # The KV cache's scales are stored as those of k's and v's outputs.
        "spares": ("output_scale",),
        "activations": activations,
    }
    per_tensor = weights.qscheme == "per_tensor"
    match weights.dtype, size, len(scheme.weight):
        case "fp8_e4m3", None, 1:
            return Layout("fp8", 8, block=weights.block_size, per_tensor=per_tensor, **shared)
        case "int8", None, 1:
            shared["spares"] += ("weight_zero_point", "input_zero_point")
            return Layout("int8", 8, per_tensor=per_tensor, **shared)
        case "fp4", 32, 1:
            return Layout("fp4", 4, size, **shared)
        case "fp4", 16, 2:
            shared["singles"] = ("weight_scale_2", "input_scale_2")
            return Layout("fp4", 4, size, **shared)
        case "int4" | "uint4", int(), 1:
            is_signed = weights.dtype == "int4"
            return Layout("awq", 4, size, zero_points=not is_signed, is_signed=is_signed, **shared)
    raise UnknownSchemeError(f"Quark's weights in {weights.dtype:.60}, {weights.qscheme!s:.60}")
