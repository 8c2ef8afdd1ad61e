"""Make checkpoints with the real quantizers. Runs in their own environment, not the project's.

    python quantize.py SOURCE CALIBRATION.txt RECIPE=OUT [RECIPE=OUT ...]

A recipe that ends in +towers does without --ignore. With --dequantized, each OUT also gets the
weights as its quantizer reads them back. A recipe such as modelopt-fp8 names a tool of
`exporters.py`, which must be on PYTHONPATH.
"""

import argparse
import json
import runpy
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

DEQUANTIZED = "dequantized/weights.safetensors"
UPCASTING = Path(__file__).parents[1] / "src/quantcheck/_engines/upcasting.py"
EXPORTERS = runpy.run_path(str(Path(__file__).with_name("exporters.py")))["BY_TOOL"]
# name: (export format, symmetric)
AUTO_ROUND = {"awq-export": ("auto_awq", False), "gptq-export": ("auto_gptq", True)}


def _integer(ignore, bits, group_size=32, symmetric=True):
    strategy = {"strategy": "group", "group_size": group_size} if group_size else {}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights | strategy}
    return {"config_groups": {"group_0": group}, "ignore": ignore}


def _transform(method, rotations, kind, block=None):
    """The SpinQuant or QuIP modifier for a recipe such as spin:R1,R2:hadamard:64."""
    from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier

    modifier = SpinQuantModifier if method == "spin" else QuIPModifier
    size = block and int(block)
    return modifier(rotations=rotations.split(","), transform_type=kind, transform_block_size=size)


def _modifiers(recipe, ignore):
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    def preset(name):
        return QuantizationModifier(targets="Linear", scheme=name, ignore=ignore)

    def rounded(*args, **kwargs):
        return QuantizationModifier(**_integer(ignore, *args, **kwargs))

    if recipe.startswith(("spin:", "quip:")):
        return [_transform(*recipe.split(":")), rounded(4)]
    return {
        "w8a8": lambda: [preset("W8A8")],
        "fp8": lambda: [preset("FP8_DYNAMIC")],
        "fp8-block": lambda: [preset("FP8_BLOCK")],
        "nvfp4": lambda: [preset("NVFP4")],
        "nvfp4a16": lambda: [preset("NVFP4A16")],
        "mxfp4": lambda: [preset("MXFP4A16")],
        "w8a16": lambda: [rounded(8, group_size=None)],
        "w3a16-asymmetric": lambda: [rounded(3, symmetric=False)],
        "w4a16": lambda: [rounded(4)],
        "w4a16-asymmetric": lambda: [rounded(4, symmetric=False)],
        "w4a16-channel": lambda: [rounded(4, group_size=None)],
        "gptq": lambda: [GPTQModifier(**_integer(ignore, 4))],
        "smoothed": lambda: [SmoothQuantModifier(smoothing_strength=0.8), preset("W8A8")],
        "rotated": lambda: [_transform("spin", "R1,R2", "random-hadamard"), rounded(4)],
    }[recipe]()


def _calibration_rows(tokenizer, text):
    ids = tokenizer(text)["input_ids"][: 16 * 256]
    return [ids[start : start + 256] for start in range(0, len(ids), 256)]


def _calibration(tokenizer, text):
    from datasets import Dataset

    rows = _calibration_rows(tokenizer, text)
    return Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(r) for r in rows]})


def _with_llm_compressor(model, tokenizer, recipe, ignore, text, out):
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from llmcompressor import oneshot

    data = {}
    if recipe in ("gptq", "smoothed", "nvfp4"):
        dataset = _calibration(tokenizer, text)
        data = {"dataset": dataset, "num_calibration_samples": len(dataset)}
    oneshot(model=model, processor=tokenizer, recipe=_modifiers(recipe, ignore), **data)
    weights = {
        name: fake_quantize(
            module.weight,
            module.weight_scale,
            getattr(module, "weight_zero_point", None),
            module.quantization_scheme.weights,
            global_scale=getattr(module, "weight_global_scale", None),
        )
        for name, module in model.named_modules()
        if hasattr(module, "weight_scale")
    }
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)
    return weights


def _with_auto_round(model, tokenizer, recipe, out):
    from auto_round import AutoRound

    export, symmetric = AUTO_ROUND[recipe]
    settings = {"bits": 4, "group_size": 32, "sym": symmetric, "iters": 0, "disable_opt_rtn": True}
    quantizer = AutoRound(model, tokenizer, device_map="cpu", low_cpu_mem_usage=False, **settings)
    model, layers = quantizer.quantize()
    weights = {
        name: model.get_submodule(name).weight.detach().clone()
        for name, layer in layers.items()
        if layer["bits"] == 4
    }
    with tempfile.TemporaryDirectory() as scratch:
        quantizer.save_quantized(scratch, format=export)
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, out)
    return weights


def _as_gpt_oss_is_published(model, tokenizer, out):
    """Round and pack the experts as MXFP4. transformers' own MXFP4 needs a GPU."""
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

    tensors, weights = dict(model.state_dict()), {}
    for name in [
        name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        blocks = tensors.pop(name).float().transpose(1, 2).unflatten(2, (-1, 32))
        exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        codes = FP4_E2M1_DATA.cast_to_fp4(blocks / 2**exponents)
        packed = pack_fp4_to_uint8(codes.reshape(-1, 32)).reshape(*blocks.shape[:3], 16)
        tensors[f"{name}_blocks"] = packed
        tensors[f"{name}_scales"] = (exponents[..., 0] + 127).to(torch.uint8)
        weights[name] = (codes * 2**exponents).flatten(2).transpose(1, 2)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    for part in (model.config, model.generation_config, tokenizer):
        part.save_pretrained(out)
    save_file({k: v.contiguous() for k, v in tensors.items()}, out / "model.safetensors")
    return weights


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--dequantized", action="store_true")
    parser.add_argument("--ignore", action="append", default=[], help="in the tool's own syntax")
    args = parser.parse_args()
    # Calibration takes minutes otherwise, on a processor with no bf16 instructions.
    upcasting = runpy.run_path(str(UPCASTING))
    upcasting["upcast_slow_matmuls"]()
    for job in args.jobs:
        recipe, _, target = job.partition("=")
        recipe, with_towers, _ = recipe.partition("+towers")
        ignore = ["lm_head", *([] if with_towers else args.ignore)]
        out = Path(target + ".partial")
        shutil.rmtree(out, ignore_errors=True)
        torch.manual_seed(0)
        # The class that it was saved from, which keeps a multimodal wrapper.
        config = transformers.AutoConfig.from_pretrained(args.source)
        loader = getattr(transformers, config.architectures[0])
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
        model = loader.from_pretrained(args.source, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.source)
        text = args.calibration.read_text(encoding="utf-8")[:100_000]
        tool, _, scheme = recipe.partition("-")
        if tool in EXPORTERS:
            batches = [torch.tensor([row]) for row in _calibration_rows(tokenizer, text)]
            EXPORTERS[tool](model, tokenizer, scheme, ignore, batches, out)
        elif recipe in AUTO_ROUND:
            weights = _with_auto_round(model, tokenizer, recipe, out)
        elif recipe == "native-mxfp4":
            weights = _as_gpt_oss_is_published(model, tokenizer, out)
        else:
            weights = _with_llm_compressor(model, tokenizer, recipe, ignore, text, out)
        if Path(args.source, "preprocessor_config.json").exists():
            transformers.AutoProcessor.from_pretrained(args.source).save_pretrained(out)
        elif (processor := Path(args.source, "processor_config.json")).exists():
            # It is in today's layout already, and Qwen's would need torchvision to load.
            shutil.copy(processor, out)
        if args.dequantized:
            (out / DEQUANTIZED).parent.mkdir()
            save_file({k: v.detach().contiguous() for k, v in weights.items()}, out / DEQUANTIZED)
        out.rename(target)
        print(json.dumps({"made": target}))


if __name__ == "__main__":
    main()
