"""NVIDIA's Model Optimizer, in config.json or hf_quant_config.json."""

from fnmatch import fnmatchcase
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.formats.base import (
    Choice,
    Format,
    Query,
    RejectedError,
    UnknownSchemeError,
)
from quantcheck._checkpoint.formats.fp8 import ExactList
from quantcheck._checkpoint.formats.layouts import PLAIN, Layout
from quantcheck._checkpoint.schemes import FP4, FP8
from quantcheck._schema.problems import NEWEST, OLDEST, Release, release_name

_MIXED = "MIXED_PRECISION"
_LAYOUTS = {
    "FP8": Layout("fp8", 8, per_tensor=True, singles=("input_scale",), activations=FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Layout("fp8", 8, activations=FP8),
    "FP8_PB_WO": Layout("fp8", 8, block=(128, 128), activations=FP8),
    "MXFP8": Layout("fp8", 8, group=32, activations=FP8),
    "NVFP4": Layout("fp4", 4, group=16, singles=("weight_scale_2", "input_scale"), activations=FP4),
    "W4A16_NVFP4": Layout("fp4", 4, group=16, singles=("weight_scale_2",), spares=("input_scale",)),
}
# The first release with an algorithm's `--quantization` method, for those that came later.
_SINCE = {"MXFP8": (0, 16), _MIXED: (0, 17), "INT8_PB_WO": (0, 35)}


class _Layer(BaseModel):
    quant_algo: str


class _Config(BaseModel):
    quant_algo: str
    exclude_modules: list[str] = Field(
        [], validation_alias=AliasChoices("exclude_modules", "ignore")
    )
    quantized_layers: dict[str, _Layer] = {}
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None


class ModelOpt(Format):
    methods = ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed", "modelopt_int8")

    def read(self, config: dict[str, Any], checkpoint: Checkpoint, release: Release) -> None:
        parsed = _Config.model_validate(config.get("quantization", config))
        self._algorithm, own_file = parsed.quant_algo.upper(), "hf_quant_config.json"
        is_elsewhere = self._algorithm == _MIXED and not parsed.quantized_layers
        if is_elsewhere and (checkpoint.folder / own_file).is_file():
            self.file, config = own_file, read_json_object(checkpoint.folder / own_file)
            parsed = _Config.model_validate(config.get("quantization", config))
        self._layers = {
            name: layer.quant_algo.upper() for name, layer in parsed.quantized_layers.items()
        }
        since = _SINCE.get(self._algorithm, OLDEST if self._algorithm in _LAYOUTS else None)
        if release <= NEWEST and (since is None or max(release, OLDEST) < since):
            served = ", ".join(name for name in _LAYOUTS if _SINCE.get(name, OLDEST) <= release)
            fix = f"Export again with an algorithm that vLLM serves: {served}."
            if since:
                fix = f"Serve with vLLM {release_name(since)} or later."
            raise RejectedError(f'"quant_algo" {self._algorithm:.60} is not supported', fix)
        # The other FP8 algorithms go by the flag, if there is one.
        self.overrides_flag = not self._algorithm.startswith("FP8_")
        if unknown := {self._algorithm, *self._layers.values()} - {_MIXED, *_LAYOUTS}:
            raise UnknownSchemeError(f"ModelOpt's algorithm {min(unknown):.60}")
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
        algorithm = self._layers.get(name) or self._layers.get(query.name) or self._algorithm
        return Choice(_LAYOUTS.get(algorithm, PLAIN))


def _matches(name: str, entry: str) -> bool:
    return "*" in entry and fnmatchcase(name, entry)
