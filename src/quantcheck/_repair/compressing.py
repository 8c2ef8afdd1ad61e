"""A compressed-tensors export that was saved uncompressed, packed with its stored scales."""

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
from quantcheck._lint.module_map import Member, ModuleMap
from quantcheck._repair import UnrepairableError
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema.problems import NEWEST

# Rounding to 2 bits moves a weight by less than this. Scales that are not its own, or codes that
# were only cast to 16 bits, move it by about 1.
_MOST_ERROR = 0.7
_Schemes = dict[tuple[Layout, Numbers], QuantizationScheme]


def uncompressed(module_map: ModuleMap) -> list[Member]:
    """The projections that are declared quantized, and have 16-bit weights beside their scales."""
    return [
        member
        for unit in module_map.units
        for member in unit.members
        if not (member.is_quantized or member.choice.layout.is_plain)
        and {"weight", member.choice.layout.scale} <= member.tensors.keys()
    ]


def compress(draft: CheckpointPatch, module_map: ModuleMap, code: str) -> None:
    """All at once, as the config has one format for each group. No code is other than the
    quantizer's own would have been."""
    members = uncompressed(module_map)
    if not (members := [it for it in members if f"{it.name}.weight" not in draft.dropped]):
        return
    if not isinstance(module_map.format, CompressedTensors):
        raise UnrepairableError("only compressed-tensors' weights can be compressed here")
    (config, *others) = (it for it in draft.quantization() if it.get("config_groups"))
    groups, schemes = _read_groups(module_map, config)
    makings = {}
    for member in members:
        layout = member.choice.layout
        if (scheme := schemes.get((layout, layout.activations))) is None:
            raise UnrepairableError(f"no group of the config describes {member.name}")
        makings[member.name] = partial(_compressed, module_map, member, scheme)
        _require_faithful(module_map, member, makings[member.name]())
    for member in members:
        names = [f"{member.name}.{leaf}" for leaf in member.tensors]
        draft.replace(member.name, names, makings[member.name])
    formats = sorted(set(groups.values()))
    for own in (config, *others):
        for name, format in groups.items():
            own["config_groups"][name]["format"] = format
        own["format"] = formats[0] if len(formats) == 1 else "mixed-precision"
        own["quantization_status"] = "compressed"
    what = f"Compressed with the stored scales, to {' and '.join(formats)}."
    draft.note(code, what, [member.name for member in members])


def _read_groups(module_map: ModuleMap, config: dict[str, Any]) -> tuple[dict[str, str], _Schemes]:
    """Each group's compressed format by its name, and its scheme by the layout that lint gives."""
    formats, schemes = {}, _Schemes()
    for name, group in config["config_groups"].items():
        if not group.get("weights"):
            continue
        try:
            scheme = QuantizationScheme.model_validate(group | {"format": None})
        except ValidationError as error:
            why = error.errors()[0]["msg"]
            raise UnrepairableError(f"compressed-tensors can't read {name}: {why}") from None
        formats[name] = infer_module_format(torch.nn.Linear, scheme).value
        alone = CompressedTensors(module_map.format.file)
        own = {
            "format": config.get("format"),
            "config_groups": {name: group | {"targets": ["Linear"]}},
        }
        alone.read(own, module_map.checkpoint, NEWEST)
        layout = alone.choose(Query("", "", "linear", stored_quantized=False)).layout
        schemes[layout, layout.activations] = scheme
    return formats, schemes


def _compressed(
    module_map: ModuleMap, member: Member, scheme: QuantizationScheme
) -> dict[str, Tensor]:
    tensors = {
        leaf: read_tensor(module_map.checkpoint, f"{member.name}.{leaf}") for leaf in member.tensors
    }
    format = infer_module_format(torch.nn.Linear, scheme).value
    try:
        # The library compiles its FP4 rounding, which would need a C++ compiler.
        with torch.compiler.set_stance("force_eager"):
            packed = BaseCompressor.get_value_from_registry(format).compress(tensors, scheme)
    except (RuntimeError, ValueError, AssertionError, IndexError):
        raise UnrepairableError(f"the scales of {member.name} do not fit its weight") from None
    # The library drops a symmetric scheme's zero points, whatever they hold.
    for leaf in tensors.keys() - packed.keys() - {"weight"}:
        if tensors[leaf].float().any():
            raise UnrepairableError(f"{member.name} has a {leaf}, and its scheme has none")
    return {f"{member.name}.{leaf}": tensor for leaf, tensor in packed.items()}


def _require_faithful(module_map: ModuleMap, member: Member, packed: dict[str, Tensor]) -> None:
    weight = read_tensor(module_map.checkpoint, f"{member.name}.weight").float()
    leaves = {name.removeprefix(f"{member.name}."): tensor for name, tensor in packed.items()}
    back = dequantized(leaves, (len(weight), weight.shape[-1]))
    if back is None or not (back - weight).norm() <= _MOST_ERROR * weight.norm():
        raise UnrepairableError(f"the scales of {member.name} do not fit its weight")
