"""How each module is quantized: what the config declares, refined by what is stored."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from quantcheck._checkpoint.files import Checkpoint, read_json_object, text_config
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo

WEIGHT_NAMES = ("weight_packed", "qweight", "weight")
SCALE_NAMES = ("weight_scale", "scales", "weight_scale_inv", "absmax")


@dataclass(frozen=True, slots=True)
class Numbers:
    """A number format. `group` values share a scale; None is a whole row or more."""

    kind: Literal["int", "float"] = "float"
    bits: int = 16
    group: int | None = None
    static: bool = False

    def __str__(self) -> str:
        name = f"{'int' if self.kind == 'int' else 'fp'}{self.bits}"
        return f"{name}/{self.group}" if self.group else name


@dataclass(frozen=True, slots=True)
class Scheme:
    weights: Numbers = Numbers()
    activations: Numbers = Numbers()

    @property
    def bits(self) -> int:
        return min(self.weights.bits, self.activations.bits)

    def __str__(self) -> str:
        if self.bits >= 16:
            return "unquantized"
        activations = f", {self.activations} activations" if self.activations.bits < 16 else ""
        return f"{self.weights} weights{activations}"


@dataclass(frozen=True, slots=True)
class Declared:
    """A checkpoint's format. `at_load` means that the engine quantizes 16-bit files itself."""

    method: str | None = None
    schemes: tuple[Scheme, ...] = ()
    at_load: bool = False

    @property
    def narrowest(self) -> Scheme:
        return min(self.schemes, key=lambda scheme: scheme.bits, default=Scheme())


_FP8 = Scheme(Numbers("float", 8), Numbers("float", 8))
_FP4 = Numbers("float", 4, 16)


def quantization_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return find_quantization_config(checkpoint)[1]


def find_quantization_config(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The file that vLLM takes it from, and the config."""
    for config in (checkpoint.config, checkpoint.text_config):
        for key in ("quantization_config", "compression_config"):
            if isinstance(config.get(key), dict):
                return "config.json", dict(config[key])
    for name in ("hf_quant_config.json", "quantize_config.json", "quant_config.json"):
        if (checkpoint.folder / name).is_file():
            config = read_json_object(checkpoint.folder / name)
            return name, _mapping(config.get("quantization")) or config
    return "config.json", {}


def declared_format(checkpoint: Checkpoint, engine_method: str | None = None) -> Declared:
    """`engine_method` is the quantization that the engine says it uses."""
    config = quantization_config(checkpoint)
    if not config:
        if engine_method is None:
            return Declared()
        return Declared(engine_method, (_named_scheme(engine_method),), at_load=True)
    method = str(config.get("quant_method") or engine_method or "unknown")
    groups = [_mapping(group) for group in _mapping(config.get("config_groups")).values()]
    if groups:
        schemes = (
            Scheme(_numbers(group.get("weights")), _numbers(group.get("input_activations")))
            for group in groups
        )
        return Declared(method, tuple(schemes))
    if bits := _positive(config.get("bits")) or _positive(config.get("w_bit")):
        kind: Literal["int", "float"] = "float" if "fp" in str(config.get("data_type")) else "int"
        weights = Numbers(kind, bits, _positive(config.get("group_size")))
        activations = Numbers(kind, min(_positive(config.get("act_bits")) or 16, 16))
        return Declared(method, (Scheme(weights, activations),))
    if "config_groups" in config or config.get("kv_cache_scheme"):
        return Declared(method)
    name = "int8" if config.get("load_in_8bit") else str(config.get("quant_algo") or method)
    return Declared(method, (_named_scheme(name),))


def declares_fp8_cache(checkpoint: Checkpoint) -> bool:
    config = quantization_config(checkpoint)
    return bool(config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo"))


def serving_dtype(checkpoint: Checkpoint, flag: str | None) -> str:
    """As vLLM chooses: the flag, else the config's dtype, with float32 narrowed to bfloat16."""
    if flag not in (None, "auto"):
        return {"half": "float16", "float": "float32"}.get(str(flag), str(flag))
    named = named_dtype(checkpoint.config)
    if named is None:
        stored = {tensor.dtype for tensor in checkpoint.tensors.values()}
        named = "float16" if stored & WIDE_FLOATS == {"F16"} else None
    return "float16" if named == "float16" else "bfloat16"


def named_dtype(config: dict[str, Any]) -> str | None:
    configs = (config, _mapping(config.get("thinker_config")), text_config(config))
    named = (it.get(key) for it in configs for key in ("dtype", "torch_dtype"))
    return next((str(name).removeprefix("torch.") for name in named if name), None)


def module_scheme(declared: Declared, tensors: dict[str, TensorInfo], values: int | None) -> Scheme:
    """One module's scheme. `values` is how many weights it has, if that is known.

    Storage settles mixed precision whatever the format's way to spell exceptions: the bytes for
    each weight give the width, and the weights for each scale give the group.
    """
    weight = next((tensors[name] for name in WEIGHT_NAMES if name in tensors), None)
    if weight is None or declared.at_load:
        return declared.narrowest
    if weight.dtype in WIDE_FLOATS:
        # With a scale beside them, these are rounded values that were saved uncompressed.
        return declared.narrowest if "weight_scale" in tensors else Scheme()
    if not values:
        return declared.narrowest
    bits = min(16, max(1, round(weight.bytes * 8 / values)))
    # int4 is also stored a byte to a value, so a width that nothing declares is the next one down.
    fitting = [scheme for scheme in declared.schemes if scheme.weights.bits == bits]
    if not fitting and weight.dtype == "I8":
        return declared.narrowest
    scheme = min(fitting, key=lambda s: s.activations.bits, default=declared.narrowest)
    scale = next((tensors[name] for name in SCALE_NAMES if name in tensors), None)
    group = values // max(scale.elements, 1) if scale else None
    kind = "float" if weight.dtype.startswith("F") else scheme.weights.kind
    is_grouped = group is not None and group <= 256 and scheme.weights.group is not None
    return replace(scheme, weights=Numbers(kind, bits, group if is_grouped else None))


def _named_scheme(name: str) -> Scheme:
    """For formats known only by name. An unknown one is given the leeway of 4 bits."""
    name = name.lower()
    if "fp4" in name:
        return Scheme(_FP4, Numbers() if "a16" in name else _FP4)
    if "fp8" in name and "4" not in name:
        return _FP8
    if "int8" in name or "w8" in name:
        return Scheme(Numbers("int", 8), Numbers("int", 8))
    return Scheme(Numbers("int", 4, 128))


def _numbers(arguments: Any) -> Numbers:
    """compressed-tensors' description of weights or activations."""
    arguments = _mapping(arguments)
    if not arguments:
        return Numbers()
    return Numbers(
        "float" if arguments.get("type") == "float" else "int",
        min(_positive(arguments.get("num_bits")) or 8, 16),
        _positive(arguments.get("group_size")),
        static=not arguments.get("dynamic"),
    )


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _positive(value: Any) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
