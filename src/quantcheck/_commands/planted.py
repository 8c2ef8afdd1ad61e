"""RTN copies of a checkpoint with faults planted in them, for `demo` and its self-test."""

from collections.abc import Mapping
from pathlib import Path

from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch import Tensor

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.quantizing import quantized
from quantcheck._checkpoint.stored import read_tensor
from quantcheck._repair.patch import CheckpointPatch

# By compressed-tensors' name for a scheme: its layout and its format.
_SCHEMES = {
    "W8A8": (Layout("int8", 8), "int-quantized"),
    "W4A16": (Layout("int32", 4, group=64, codes="weight_packed"), "pack-quantized"),
    "FP8_DYNAMIC": (Layout("fp8", 8), "float-quantized"),
}


def planted_copy(
    reference: Checkpoint,
    folder: Path,
    scheme: str | None,
    gains: Mapping[str, float],
    dtype: str | None = None,
) -> Path:
    """Write a copy with its projections in this scheme, and these modules' outputs multiplied."""
    patch, tensors = CheckpointPatch(reference), dict[str, Tensor]()
    names = [name for name in reference.tensors if name.endswith("_proj.weight")]
    for name in names:
        module = name.removesuffix(".weight")
        weight = read_tensor(reference, name) * gains.get(module, 1)
        parts = (
            quantized(weight, _SCHEMES[scheme][0], weight.dtype) if scheme else {"weight": weight}
        )
        tensors |= {f"{module}.{parameter}": tensor for parameter, tensor in parts.items()}
    patch.replace_tensors("projections", [*{*names, *tensors}], lambda: tensors)
    config = patch.json_file("config.json")
    if dtype:
        config["dtype"] = dtype
    if scheme:
        group = preset_name_to_scheme(scheme, ["Linear"])
        if size := _SCHEMES[scheme][0].group:
            group.weights.group_size = size
        config["quantization_config"] = QuantizationConfig(
            config_groups={"group_0": group},
            ignore=["lm_head", r"re:.*\.gate$"] if reference.has_experts else ["lm_head"],
            format=_SCHEMES[scheme][1],
            quantization_status="compressed",
        ).model_dump(mode="json")
    patch.write(folder, may_move=False)
    return folder
