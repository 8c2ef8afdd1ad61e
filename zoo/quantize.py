"""Make checkpoints with the real quantizers. Runs in their own environment, not the project's.

    python quantize.py SOURCE CALIBRATION.txt RECIPE=OUT [RECIPE=OUT ...]

A recipe that ends in +towers does without --ignore. With --dequantized, each OUT also gets the
weights as its quantizer reads them back. A recipe such as modelopt-fp8 names a tool of
`exporters.py`, which must be on PYTHONPATH.
"""

import argparse
import json
import re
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
# These tune the rounding and the clipping. name: (export format, symmetric, group size)
TUNED = {"autoround": ("auto_gptq", True, 32), "autoround-asymmetric": ("auto_awq", False, 64)}
# The recipes of llm-compressor that need calibration data.
_CALIBRATED = re.compile(r".*gptq.*|awq.*|smoothed(-int4)?|imatrix|nvfp4")
# AWQ's search is slow, and a single sample leaves GPTQ's Hessian singular.
_MOST_SAMPLES = {"awq": 2, "awq-gptq": 4, "gptq-few": 1}
_QKV = ["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"]
_NORM_TO_MLP = ("re:.*post_attention_layernorm", ["re:.*gate_proj", "re:.*up_proj"])
_UP_TO_DOWN = ("re:.*up_proj", ["re:.*down_proj"])
# By model type, where llm-compressor has no mappings: (a module, the projections that read it).
_SMOOTHING_PAIRS = {
    "gpt_neox": [
        ("re:.*input_layernorm", ["re:.*query_key_value"]),
        ("re:.*post_attention_layernorm", ["re:.*dense_h_to_4h"]),
    ],
    "granitemoe": [("re:.*input_layernorm", _QKV), _UP_TO_DOWN],
    "idefics3": [
        ("re:.*text_model.*input_layernorm", [f"re:.*text_model.*{role}_proj" for role in "qkv"]),
        _NORM_TO_MLP,
        _UP_TO_DOWN,
    ],
    # Its norms follow each block, so no projection reads one.
    "olmo2": [("re:.*v_proj", ["re:.*o_proj"]), _UP_TO_DOWN],
}


def _integer(ignore, bits, group_size=32, symmetric=True, **settings):
    strategy = {"strategy": "group", "group_size": group_size} if group_size else {}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights | strategy | settings}
    return {"config_groups": {"group_0": group}, "ignore": ignore}


def _transform(method, rotations, kind, block=None):
    """The SpinQuant or QuIP modifier for a recipe such as spin:R1,R2:hadamard:64."""
    from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier

    modifier = SpinQuantModifier if method == "spin" else QuIPModifier
    size = block and int(block)
    return modifier(rotations=rotations.split(","), transform_type=kind, transform_block_size=size)


def _smoothquant(model_type):
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    pairs = _SMOOTHING_PAIRS.get(model_type, [])
    mappings = [[readers, module] for module, readers in pairs if module.endswith("norm")]
    return SmoothQuantModifier(smoothing_strength=0.8, mappings=mappings or None)


def _full_smoothing(model_type):
    """SmoothQuant with all of the activations' range moved into the weights."""
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    mappings = [[readers, module] for module, readers in _SMOOTHING_PAIRS.get(model_type, [])]
    return SmoothQuantModifier(smoothing_strength=1.0, mappings=mappings or None)


def _awq(model_type, **settings):
    from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    # AWQ pins its activations for a GPU, and fails where there is none.
    IntermediatesCache.pin_memory = lambda *_: None
    mappings = [AWQMapping(*pair) for pair in _SMOOTHING_PAIRS.get(model_type, [])]
    return AWQModifier(n_grid=10, mappings=mappings or None, **settings)


def _modifiers(recipe, ignore, model_type):
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    def preset(name, modifier=QuantizationModifier):
        return modifier(targets="Linear", scheme=name, ignore=ignore)

    def rounded(*args, **kwargs):
        return QuantizationModifier(**_integer(ignore, *args, **kwargs))

    def gptq(*args, **kwargs):
        return GPTQModifier(**_integer(ignore, *args, **kwargs))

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
        "w4a16-128": lambda: [rounded(4, 128)],
        "mse": lambda: [rounded(4, 64, observer="mse")],
        "mse-channel": lambda: [rounded(4, None, observer="mse")],
        "imatrix": lambda: [rounded(4, 64, observer="imatrix_mse")],
        "gptq": lambda: [gptq(4)],
        "gptq-few": lambda: [gptq(4, 64)],
        "gptq-channel": lambda: [gptq(4, None)],
        "gptq-w3": lambda: [gptq(3, symmetric=False)],
        "gptq-fp8": lambda: [preset("FP8_DYNAMIC", GPTQModifier)],
        "gptq-nvfp4": lambda: [preset("NVFP4A16", GPTQModifier)],
        "awq": lambda: [_awq(model_type), rounded(4, symmetric=False)],
        "awq-gptq": lambda: [_awq(model_type, duo_scaling=False), gptq(4, 64)],
        "smoothed": lambda: [_smoothquant(model_type), preset("W8A8")],
        "smoothed-int4": lambda: [_full_smoothing(model_type), rounded(4, 128)],
        "smoothed-gptq": lambda: [_smoothquant(model_type), preset("W8A8", GPTQModifier)],
        "rotated-gptq": lambda: [_transform("spin", "R1,R2", "random-hadamard"), gptq(4)],
        "rotated": lambda: [_transform("spin", "R1,R2", "random-hadamard"), rounded(4)],
    }[recipe]()


def _calibration_rows(tokenizer, text, samples):
    ids = tokenizer(text)["input_ids"][: samples * 256]
    return [ids[start : start + 256] for start in range(0, len(ids), 256)]


def _calibration(rows):
    from datasets import Dataset

    return Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(r) for r in rows]})


def _with_llm_compressor(model, tokenizer, recipe, ignore, rows, out):
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from llmcompressor import oneshot

    data = {}
    if _CALIBRATED.fullmatch(recipe):
        dataset = _calibration(rows)
        data = {"dataset": dataset, "num_calibration_samples": len(dataset)}
    modifiers = _modifiers(recipe, ignore, model.config.model_type)
    oneshot(model=model, processor=tokenizer, recipe=modifiers, **data)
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


def _with_auto_round(model, tokenizer, recipe, rows, out):
    from auto_round import AutoRound

    if recipe in TUNED:
        export, symmetric, group_size = TUNED[recipe]
        # Its learning rate is 1 / iters, so a short run can move a weight as far as a long one.
        settings = {"iters": 20, "batch_size": 1, "amp": False, "enable_torch_compile": False}
        dataset = [torch.tensor([row[:128]]) for row in rows]
        settings |= {"dataset": dataset, "nsamples": len(rows), "seqlen": 128}
    else:
        (export, symmetric), group_size = AUTO_ROUND[recipe], 32
        settings = {"iters": 0, "disable_opt_rtn": True}
    settings |= {"bits": 4, "group_size": group_size, "sym": symmetric}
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
    parser.add_argument("--samples", type=int, default=16, help="of 256 tokens, to calibrate on")
    args = parser.parse_args()
    upcasting = runpy.run_path(str(UPCASTING))
    # The upcast products have no backward pass, so the tuned recipes run before they take over.
    for job in sorted(args.jobs, key=lambda job: job.partition("=")[0] not in TUNED):
        recipe, _, target = job.partition("=")
        recipe, with_towers, _ = recipe.partition("+towers")
        if recipe not in TUNED:
            # Calibration takes minutes otherwise, on a processor with no bf16 instructions.
            upcasting["upcast_slow_matmuls"]()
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
        rows = _calibration_rows(tokenizer, text, _MOST_SAMPLES.get(recipe, args.samples))
        tool, _, scheme = recipe.partition("-")
        if tool in EXPORTERS:
            batches = [torch.tensor([row]) for row in rows]
            EXPORTERS[tool](model, tokenizer, scheme, ignore, batches, out)
        elif recipe in AUTO_ROUND or recipe in TUNED:
            weights = _with_auto_round(model, tokenizer, recipe, rows, out)
        elif recipe == "native-mxfp4":
            weights = _as_gpt_oss_is_published(model, tokenizer, out)
        else:
            weights = _with_llm_compressor(model, tokenizer, recipe, ignore, rows, out)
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
