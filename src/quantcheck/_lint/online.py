"""Online quantization: what `--quantization` makes of 16-bit weights as vLLM loads them."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from quantcheck._checkpoint.formats.base import RejectedError
from quantcheck._checkpoint.formats.patterns import Patterns, marked
from quantcheck._checkpoint.schemes import FP4, FP8, Numbers, Scheme
from quantcheck._lint.module_map import FusedModule, ModuleMap
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Problem

_FP8, _NVFP4 = Scheme(FP8, FP8), Scheme(FP4, FP4)
_MXFP4 = Scheme(Numbers("float", 4, 32), Numbers("float", 4, 32))
_INT8 = Scheme(Numbers("int", 8))


class _Method(NamedTuple):
    """An online method's schemes. None where it leaves that kind of module in 16 bits."""

    linear: Scheme | None = None
    moe: Scheme | None = None


_METHODS = {
    **dict.fromkeys(
        ("fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block", "ptpc_fp8", "mxfp8"),
        _Method(_FP8, _FP8),
    ),
    "mxfp4": _Method(_MXFP4, _MXFP4),
    "mxfp4_hadamard32": _Method(linear=_MXFP4),
    "nvfp4_weight_only": _Method(linear=Scheme(FP4)),
    "nvfp4_per_token": _Method(moe=_NVFP4),
    **dict.fromkeys(("experts_int8", "int8_per_channel_weight_only"), _Method(moe=_INT8)),
    # It takes everything from --quantization-config.
    "online": _Method(),
}
# The names that --quantization-config has for a weight's format, besides the methods'.
_WEIGHTS = {
    **dict.fromkeys(
        ("fp8_per_tensor_static", "fp8_per_channel_static", "fp8_per_block_static"),
        _Method(_FP8, _FP8),
    ),
    "int8_per_channel_static": _Method(moe=_INT8),
}
# These read their settings from the checkpoint, and can't start without them.
_NEED_A_CHECKPOINT = (
    *("gptq", "auto_gptq", "gptq_marlin", "gptq_marlin_24", "gptq_bitblas", "cpu_gptq"),
    *("awq", "auto_awq", "awq_marlin", "cpu_awq", "moe_wna16", "auto-round", "inc"),
    *("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed", "modelopt_int8"),
    *("compressed-tensors", "quark", "torchao", "fbgemm_fp8", "petit_nvfp4", "bitblas", "hqq"),
)
_CONFIG_BY_OVERRIDE = {"quantization_config_file", "quantization_config_dict_json"}


class _Spec(BaseModel):
    weight: str | None = None


class _Config(BaseModel):
    """The value of --quantization-config."""

    linear: str | _Spec | None = None
    moe: str | _Spec | None = None
    ignore: list[str] = []
    targets: dict[str, str] | None = None


def online_schemes(module_map: ModuleMap, flags: EngineFlags) -> dict[str, Scheme] | None:
    """The scheme of each module that vLLM quantizes as it loads. None if that is not known."""
    method = _Method() if module_map.format.is_declared else _METHODS.get(flags.quantization or "")
    if method is None:
        return None
    try:
        config = _Config.model_validate(flags.extra_object("--quantization-config"))
        ignored, targets = _Names(config.ignore), _Names(list(config.targets or ()))
        schemes: dict[str, Scheme] = {}
        for fused in filter(is_quantizable, module_map.fused_modules):
            kind = "moe" if fused.kind == "experts" else "linear"
            if config.targets is None:
                scheme = _scheme(getattr(config, kind), kind) or getattr(method, kind)
            else:
                scheme = _scheme(config.targets.get(targets.first(fused) or ""), kind)
            if scheme and not ignored.first(fused):
                schemes |= dict.fromkeys(fused.listed_names, scheme)
    except (ValidationError, RejectedError, KeyError):
        return None
    # Targets go by vLLM's names for the modules, which may not be the stored ones.
    return None if config.targets and not schemes else schemes


def online_problems(module_map: ModuleMap, flags: EngineFlags) -> Iterator[Problem]:
    method, format = flags.quantization, module_map.format
    if method is None or format.unknown:
        return
    if format.is_declared:
        if method in _METHODS:
            yield from format.flag_problems(method)
    elif method in _NEED_A_CHECKPOINT:
        if not _CONFIG_BY_OVERRIDE & flags.extra_object("--hf-overrides").keys():
            message = (
                f"vLLM refuses --quantization {method} here: that method loads a checkpoint that "
                "is already quantized, and this one has no quantization config."
            )
            fix = (
                f"Serve the {method} export, or serve this one without --quantization. "
                "To quantize it as it loads, use --quantization fp8."
            )
            yield Problem("config-rejected", message, fix, effect="crash")
    elif lacks_its_config(flags):
        message = "vLLM refuses --quantization online with no --quantization-config."
        fix = "Give --quantization-config, or name a method such as --quantization fp8."
        yield Problem("config-rejected", message, fix, effect="crash")
    elif online_schemes(module_map, flags) is None:
        message = f"Lint has no rules for what --quantization {method} makes of 16-bit weights."
        yield Problem("not-checked", message, "Run `quantcheck smoke` with it.", severity="info")


def lacks_its_config(flags: EngineFlags) -> bool:
    """Whether `--quantization online` is given without the `--quantization-config` it needs."""
    return flags.quantization == "online" and not flags.extra_object("--quantization-config")


def is_moe_only(method: str) -> bool:
    """Whether this online method quantizes only the experts of MoE layers."""
    return _METHODS[method].moe is not None and _METHODS[method].linear is None


def is_quantizable(fused: FusedModule) -> bool:
    """Whether online quantization can apply: the module is in 16 bits, and is linear or MoE."""
    is_plain = all(projection.choice.layout.is_plain for projection in fused.projections)
    return is_plain and fused.kind not in ("head", "embedding")


def _scheme(spec: str | _Spec | None, kind: str) -> Any:
    """The scheme that a spec gives this kind of module. Raises KeyError for an unknown name."""
    name = spec.weight if isinstance(spec, _Spec) else spec
    return getattr((_METHODS | _WEIGHTS)[name], kind) if name else None


class _Names:
    """A list of module names, wildcards, and patterns that start with `re:`."""

    def __init__(self, entries: list[str]) -> None:
        self._entries, self._patterns = entries, Patterns(marked(entries))

    def first(self, fused: FusedModule) -> str | None:
        """The first entry that matches the module."""
        names = (fused.name, fused.projections[0].name)
        wildcards = (entry for entry in self._entries for name in names if fnmatchcase(name, entry))
        return self._patterns.first(*names) or next(wildcards, None)
