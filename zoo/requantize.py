"""Quantize with an argument that quantcheck printed, pasted into the tool's call as a user would.

It runs in the quantizers' environment, and reads a JSON list of jobs on stdin. Each has `tool`,
`source`, `argument` and `out`. One for llm-compressor may name a `scheme`, and set
`save_compressed`. One for AutoRound may name a `format`, and set `is_model_free` to have it work
from the files.
"""

import copy
import gc
import json
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers

_UPCASTING = Path(__file__).parents[1] / "src/quantcheck/_engines/upcasting.py"
_ROWS = [list(range(start, start + 64)) for start in (10, 90)]


def _keywords(job):
    return eval(f"dict({job['argument']})")


def _with_llm_compressor(model, tokenizer, job):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, data = job.get("scheme", "W8A8"), {}
    if scheme in ("FP8", "NVFP4"):
        rows = {"input_ids": _ROWS, "attention_mask": [[1] * len(row) for row in _ROWS]}
        data = {"dataset": Dataset.from_dict(rows), "num_calibration_samples": len(_ROWS)}
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, **_keywords(job))
    oneshot(model=model, processor=tokenizer, recipe=recipe, **data)
    model.save_pretrained(job["out"], save_compressed=job.get("save_compressed", True))


def _with_auto_round(model, tokenizer, job):
    from auto_round import AutoRound

    settings = {"bits": 4, "group_size": 32, "iters": 0, "disable_opt_rtn": True}
    if Path(job["source"], "processor_config.json").exists():
        settings["processor"] = transformers.AutoProcessor.from_pretrained(job["source"])
    settings |= {"device_map": "cpu", "low_cpu_mem_usage": False, "enable_torch_compile": False}
    # AutoRound collects garbage after each block, and would walk all that was imported.
    gc.freeze()
    if job.get("is_model_free"):
        model = job["source"]
    quantizer = AutoRound(model, tokenizer, **settings, **_keywords(job))
    with tempfile.TemporaryDirectory() as scratch:
        quantizer.quantize_and_save(scratch, format=job.get("format", "auto_round"))
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, job["out"])


def _with_model_opt(model, tokenizer, job):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    exec(job["argument"], {"config": config})
    with torch.no_grad():
        mtq.quantize(model, config, lambda model: model(torch.tensor(_ROWS)))
        export_hf_checkpoint(model, export_dir=job["out"])


def _with_gptq_model(model, tokenizer, job):
    # Its default leaves too few on a machine with two cores.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import GPTQModel, QuantizeConfig

    settings = {"bits": 4, "group_size": 32, "device": "cpu", "offload_to_disk": False}
    wrapped = GPTQModel.load(job["source"], QuantizeConfig(**settings, **_keywords(job)))
    batches = (torch.tensor([row]) for row in _ROWS)
    wrapped.quantize(
        [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches]
    )
    wrapped.save(job["out"])


def _with_quark(model, tokenizer, job):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config.config import FP8E4M3PerTensorSpec, QConfig, QLayerConfig

    weights = QLayerConfig(weight=FP8E4M3PerTensorSpec(is_dynamic=False).to_quantization_spec())
    quantizer = ModelQuantizer(QConfig(global_quant_config=weights, **_keywords(job)))
    with torch.no_grad():
        export_safetensors(quantizer.freeze(quantizer.quantize_model(model)), job["out"])


_BY_TOOL = {
    "llm-compressor": _with_llm_compressor,
    "AutoRound": _with_auto_round,
    "ModelOpt": _with_model_opt,
    "GPTQModel": _with_gptq_model,
    "Quark": _with_quark,
}


def main():
    runpy.run_path(str(_UPCASTING))["upcast_slow_matmuls"]()
    for job in json.load(sys.stdin):
        config = transformers.AutoConfig.from_pretrained(job["source"])
        loader = getattr(transformers, config.architectures[0])
        model = loader.from_pretrained(job["source"], dtype=torch.bfloat16)
        tokenizer = transformers.AutoTokenizer.from_pretrained(job["source"])
        _BY_TOOL[job["tool"]](model, tokenizer, job)
        tokenizer.save_pretrained(job["out"])


if __name__ == "__main__":
    main()
