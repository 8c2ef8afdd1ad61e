"""demo: a small real model, a healthy quantized copy, and a broken one."""

import os
from collections.abc import Iterator
from pathlib import Path

from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch import Tensor

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.quantizing import quantized
from quantcheck._checkpoint.stored import read_tensor
from quantcheck._commands.compare import compare
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._report.report import Report
from quantcheck._scratch import scratch_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BROKEN_MODULE, _FACTOR = "model.layers.7.mlp.down_proj", 10


def demo_steps(engine: str) -> Iterator[str | Report]:
    """Yield what to show, in order: a line that says what comes next, or a report."""
    yield f"Quantizing {MODEL} (270 MB, downloaded once) to int8, and breaking a copy."
    reference = read_checkpoint(locate(MODEL))
    with scratch_folder() as scratch:
        yield "1. The healthy copy."
        healthy = _quantized_copy(reference, scratch / "healthy", 1)
        yield compare(MODEL, healthy, preset="quick", engine=engine, config=os.devnull)
        yield f"2. The same, with the scale of {_BROKEN_MODULE} multiplied by {_FACTOR}."
        broken = _quantized_copy(reference, scratch / "broken", _FACTOR)
        yield compare(MODEL, broken, preset="quick", engine=engine, config=os.devnull)


def _quantized_copy(reference: Checkpoint, folder: Path, factor: int) -> Path:
    """Write a round-to-nearest W8A8 copy, with the scale of one module multiplied by `factor`."""
    patch, tensors = CheckpointPatch(reference), dict[str, Tensor]()
    for name in reference.tensors:
        if not name.endswith("_proj.weight"):
            continue
        weight, module = read_tensor(reference, name), name.removesuffix(".weight")
        parts = quantized(weight, Layout("int8", 8), weight.dtype)
        tensors |= {f"{module}.{parameter}": tensor for parameter, tensor in parts.items()}
    tensors[f"{_BROKEN_MODULE}.weight_scale"] *= factor
    patch.replace_tensors("projections", tensors, lambda: tensors)
    patch.json_file("config.json")["quantization_config"] = QuantizationConfig(
        config_groups={"group_0": preset_name_to_scheme("W8A8", ["Linear"])},
        ignore=["lm_head"],
        format="int-quantized",
        quantization_status="compressed",
    ).model_dump(mode="json")
    patch.write(folder, may_move=False)
    return folder
