"""demo: a small real model, a healthy quantized copy, and a broken one."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._report import Report
from quantcheck._scratch import scratch_folder
from quantcheck._workflows.comparing import compare

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BROKEN_MODULE, _FACTOR = "model.layers.7.mlp.down_proj", 10


def demo(engine: str) -> Iterator[str | Report]:
    """What to show, in order: a line that says what comes next, or a report."""
    yield f"Quantizing {MODEL} (270 MB, downloaded once) to int8, and breaking a copy."
    reference = read_checkpoint(locate(MODEL))
    tensors, config = _quantized(reference)
    with scratch_folder() as scratch:
        yield "1. The healthy copy."
        healthy = _save(reference, tensors, config, Path(scratch, "healthy"))
        yield compare(MODEL, healthy, preset="quick", engine=engine, config=os.devnull)
        yield f"2. The same, with the scale of {_BROKEN_MODULE} multiplied by {_FACTOR}."
        tensors[f"{_BROKEN_MODULE}.weight_scale"] *= _FACTOR
        broken = _save(reference, tensors, config, Path(scratch, "broken"))
        yield compare(MODEL, broken, preset="quick", engine=engine, config=os.devnull)


def _quantized(reference: Checkpoint) -> tuple[dict[str, torch.Tensor], QuantizationConfig]:
    """Round to nearest, in compressed-tensors' W8A8 format."""
    scheme = preset_name_to_scheme("W8A8", ["Linear"])
    tensors = load_file(reference.folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name]
        lowest, highest = weight.aminmax(dim=1, keepdim=True)
        scale, zero = calculate_qparams(lowest, highest, scheme.weights)
        tensors[name] = quantize(weight, scale, zero, scheme.weights, dtype=torch.int8)
        tensors[f"{name}_scale"] = scale
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        ignore=["lm_head"],
        format="int-quantized",
        quantization_status="compressed",
    )
    return tensors, config


def _save(
    reference: Checkpoint,
    tensors: dict[str, torch.Tensor],
    config: QuantizationConfig,
    folder: Path,
) -> Path:
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(reference.folder / name, folder / name)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    whole = reference.config | {"quantization_config": config.model_dump(mode="json")}
    (folder / "config.json").write_text(json.dumps(whole), encoding="utf-8")
    return folder
