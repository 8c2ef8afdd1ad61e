"""NVIDIA's Model Optimizer, in config.json or hf_quant_config.json."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.formats.base import (
    Choice,
    Format,
    GroupSize,
    Query,
    RejectedError,
    UnknownSchemeError,
)
from quantcheck._checkpoint.formats.fp8 import ExactList
from quantcheck._checkpoint.formats.layouts import NVFP4, PLAIN, Layout
from quantcheck._checkpoint.schemes import FP8
from quantcheck._schema.problems import NEWEST, OLDEST, Release, release_name

_MIXED, _INT8 = "MIXED_PRECISION", "INT8_PB_WO"
_LAYOUTS = {
    "FP8": Layout("fp8", 8, per_tensor=True, singles=("input_scale",), activations=FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Layout("fp8", 8, activations=FP8),
    "FP8_PB_WO": Layout("fp8", 8, block=(128, 128), activations=FP8),
    "W8A16_FP8": Layout("fp8", 8, per_tensor=True, spares=("input_scale",)),
    # Its group size is in the config.
    _INT8: Layout("int8", 8),
    "MXFP8": Layout("fp8", 8, group=32, activations=FP8),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": Layout("fp4", 4, group=16, singles=("weight_scale_2",), spares=("input_scale",)),
}
# The first release with an algorithm's `--quantization` method, for those that came later.
_SINCE = {"MXFP8": (0, 16), _MIXED: (0, 17), _INT8: (0, 35), "W8A16_FP8": (0, 36)}


class _Layer(BaseModel):
    quant_algo: str
    group_size: GroupSize | None = Field(
        None,
        validation_alias=AliasChoices(
            "group_size", AliasPath("config_groups", "group_0", "weights", "group_size")
        ),
    )

    @property
    def layout(self) -> Layout:
        algorithm = self.quant_algo.upper()
        if algorithm != _INT8:
            return _LAYOUTS.get(algorithm, PLAIN)
        if not self.group_size or self.group_size < 0:
            raise RejectedError(f'{_INT8} needs a "group_size"')
        return replace(_LAYOUTS[_INT8], group=self.group_size)


class _Config(_Layer):
    exclude_modules: list[str] = Field(
        [], validation_alias=AliasChoices("exclude_modules", "ignore")
    )
    quantized_layers: dict[str, _Layer] = {}
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None


class ModelOpt(Format):
    methods: ClassVar[tuple[str, ...]] = (
        "modelopt",
        "modelopt_fp4",
        "modelopt_mxfp8",
        "modelopt_mixed",
        "modelopt_int8",
    )

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        parsed = _Config.model_validate(config.get("quantization", config))
        self._algorithm, own_file = parsed.quant_algo.upper(), "hf_quant_config.json"
        is_elsewhere = self._algorithm == _MIXED and not parsed.quantized_layers
        if is_elsewhere and (checkpoint.folder / own_file).is_file():
            self.file, config = own_file, read_json_object(checkpoint.folder / own_file)
            parsed = _Config.model_validate(config.get("quantization", config))
        listed = {layer.quant_algo.upper() for layer in parsed.quantized_layers.values()}
        since = _SINCE.get(self._algorithm, OLDEST if self._algorithm in _LAYOUTS else None)
        if release <= NEWEST and (since is None or max(release, OLDEST) < since):
            served = ", ".join(name for name in _LAYOUTS if _SINCE.get(name, OLDEST) <= release)
            fix = f"Export again with an algorithm that vLLM serves: {served}."
            if since:
                fix = f"Serve with vLLM {release_name(since)} or later."
            raise RejectedError(f'"quant_algo" {self._algorithm:.60} is not supported', fix)
        # The other FP8 algorithms go by the flag, if there is one.
        self.overrides_flag = not self._algorithm.startswith("FP8_")
        if unknown := {self._algorithm, *listed} - {_MIXED, *_LAYOUTS}:
            raise UnknownSchemeError(f"ModelOpt's algorithm {min(unknown):.60}")
        self._layout = parsed.layout
        self._layers = {name: layer.layout for name, layer in parsed.quantized_layers.items()}
        self.exclusion_key = "ignore" if "ignore" in config else "exclude_modules"
        self.exclusions = parsed.exclude_modules
        self._excluded = ExactList(self.exclusions)
        self.has_fp8_cache = bool(parsed.kv_cache_quant_algo or parsed.kv_cache_scheme)
        self.has_cache_scales = self.has_fp8_cache

    def choose(self, query: Query) -> Choice:
        name = query.fused_name
        partial = (entry for entry in self.exclusions if entry in name or _matches(name, entry))
        entry = self._excluded.entry_for(query) or next(partial, None)
        if entry or query.kind == "embedding":
            return Choice(PLAIN, entry)
        return Choice(self._layers.get(name) or self._layers.get(query.name) or self._layout)


class Mxfp8(ModelOpt):
    """MXFP8 as MiniMax publishes it, which vLLM reads as ModelOpt's."""

    methods = ("mxfp8",)

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        if config.get("moe_quant_algo"):
            raise UnknownSchemeError("MXFP8 with experts in another format")
        ignored = config.get("ignored_layers") or []
        super().read({"quant_algo": "MXFP8", "ignore": ignored} | config, checkpoint, release)
        self.exclusion_key = "ignored_layers"
        if any(name.endswith(".weight_scale_inv") for name in checkpoint.tensors):
            self._layout = replace(self._layout, scale="weight_scale_inv")


def _matches(name: str, entry: str) -> bool:
    return "*" in entry and fnmatchcase(name, entry)
