"""Pack a compressed-tensors export that was saved uncompressed, with its stored scales."""

from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationScheme
from pydantic import ValidationError
from torch import Tensor

from quantcheck._checkpoint.formats.base import Query
from quantcheck._checkpoint.formats.compressed import CompressedTensors
from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.schemes import Numbers
from quantcheck._checkpoint.stored import dequantized, read_tensor
from quantcheck._lint.module_map import CheckpointProjection, ModuleMap
from quantcheck._repair import UnrepairableError
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema.problems import NEWEST

# Rounding to 2 bits moves a weight by less than this. Scales that are not its own, or codes that
# were only cast to 16 bits, move it by about 1.
_MAX_ERROR = 0.7
_Schemes = dict[tuple[Layout, Numbers], QuantizationScheme]


def uncompressed(module_map: ModuleMap) -> list[CheckpointProjection]:
    """Return the projections that are declared quantized, but have a 16-bit weight and a scale."""
    return [
        projection
        for fused in module_map.fused_modules
        for projection in fused.projections
        if not (projection.is_quantized or projection.choice.layout.is_plain)
        and {"weight", projection.choice.layout.scale} <= projection.tensors.keys()
    ]


def compress(patch: CheckpointPatch, module_map: ModuleMap, code: str) -> None:
    """Pack every uncompressed projection, to the same values that the quantizer would have written.

    They are packed all at once, because the config has one format for each group.
    """
    projections = [
        projection
        for projection in uncompressed(module_map)
        if f"{projection.name}.weight" not in patch.dropped
    ]
    if not projections:
        return
    if not isinstance(module_map.format, CompressedTensors):
        raise UnrepairableError("only compressed-tensors' weights can be compressed here")
    configs = [config for config in patch.quantization_configs() if config.get("config_groups")]
    group_formats, schemes = _read_groups(module_map, configs[0])
    factories = {}
    for projection in projections:
        layout = projection.choice.layout
        if (scheme := schemes.get((layout, layout.activations))) is None:
            raise UnrepairableError(f"no group of the config describes {projection.name}")
        factories[projection.name] = partial(_compressed, module_map, projection, scheme)
        _require_round_trip(module_map, projection, factories[projection.name]())
    for projection in projections:
        names = [f"{projection.name}.{parameter}" for parameter in projection.tensors]
        patch.replace_tensors(projection.name, names, factories[projection.name])
    formats = sorted(set(group_formats.values()))
    for config in configs:
        for name, format in group_formats.items():
            config["config_groups"][name]["format"] = format
        config["format"] = formats[0] if len(formats) == 1 else "mixed-precision"
        config["quantization_status"] = "compressed"
    description = f"Compressed with the stored scales, to {' and '.join(formats)}."
    patch.log(code, description, [projection.name for projection in projections])


def _read_groups(module_map: ModuleMap, config: dict[str, Any]) -> tuple[dict[str, str], _Schemes]:
    """Return each config group's compressed format by its name, and its scheme by its layout."""
    formats, schemes = {}, _Schemes()
    for name, group in config["config_groups"].items():
        if not group.get("weights"):
            continue
        try:
            scheme = QuantizationScheme.model_validate(group | {"format": None})
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise UnrepairableError(f"compressed-tensors can't read {name}: {reason}") from None
        formats[name] = infer_module_format(torch.nn.Linear, scheme).value
        reader = CompressedTensors(module_map.format.file)
        one_group = {
            "format": config.get("format"),
            "config_groups": {name: group | {"targets": ["Linear"]}},
        }
        reader.read(one_group, module_map.checkpoint, NEWEST)
        layout = reader.choose(Query("", "", "linear", stored_quantized=False)).layout
        schemes[layout, layout.activations] = scheme
    return formats, schemes


def _compressed(
    module_map: ModuleMap, projection: CheckpointProjection, scheme: QuantizationScheme
) -> dict[str, Tensor]:
    tensors = {
        parameter: read_tensor(module_map.checkpoint, f"{projection.name}.{parameter}")
        for parameter in projection.tensors
    }
    format = infer_module_format(torch.nn.Linear, scheme).value
    try:
        # The library compiles its FP4 rounding, which would need a C++ compiler.
        with torch.compiler.set_stance("force_eager"):
            packed = BaseCompressor.get_value_from_registry(format).compress(tensors, scheme)
    except (RuntimeError, ValueError, AssertionError, IndexError):
        raise UnrepairableError(f"the scales of {projection.name} do not fit its weight") from None
    # The library drops a symmetric scheme's zero points, whatever they hold.
    for parameter in tensors.keys() - packed.keys() - {"weight"}:
        if tensors[parameter].float().any():
            raise UnrepairableError(f"{projection.name} has a {parameter}, and its scheme has none")
    return {f"{projection.name}.{parameter}": tensor for parameter, tensor in packed.items()}


def _require_round_trip(
    module_map: ModuleMap, projection: CheckpointProjection, packed: dict[str, Tensor]
) -> None:
    """Raise unless the packed tensors dequantize to about the stored weight."""
    weight = read_tensor(module_map.checkpoint, f"{projection.name}.weight").float()
    parameters = {
        name.removeprefix(f"{projection.name}."): tensor for name, tensor in packed.items()
    }
    recovered = dequantized(parameters, (len(weight), weight.shape[-1]))
    if recovered is None or not (recovered - weight).norm() <= _MAX_ERROR * weight.norm():
        raise UnrepairableError(f"the scales of {projection.name} do not fit its weight")
