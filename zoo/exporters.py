"""ModelOpt, Quark and GPTQModel, each run as its own manual shows. `quantize.py` calls them.

Each takes a `scheme`, which is the recipe less the tool's name, `ignore` in the tool's own syntax,
and calibration `batches` of token ids, [1, tokens] each.
"""

import copy
import os

import torch

_MODELOPT = {
    "fp8": "FP8_DEFAULT_CFG",
    "fp8-kv": "FP8_DEFAULT_CFG",
    "nvfp4": "NVFP4_DEFAULT_CFG",
    "int8-smoothquant": "INT8_SMOOTHQUANT_CFG",
}


def with_modelopt(model, tokenizer, scheme, ignore, batches, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, _MODELOPT[scheme]))
    if scheme.endswith("-kv"):
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    config["quant_cfg"] += [{"quantizer_name": pattern, "enable": False} for pattern in ignore]

    def calibrate(model):
        for batch in batches:
            model(batch, logits_to_keep=1)

    with torch.no_grad():
        export_hf_checkpoint(mtq.quantize(model, config, calibrate), export_dir=out)
    tokenizer.save_pretrained(out)


def with_quark(model, tokenizer, scheme, ignore, batches, out):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    template = LLMTemplate.get(model.config.model_type)
    scheme, has_cache, _ = scheme.partition("-kv")
    cache = scheme if has_cache else None
    config = template.get_config(scheme, kv_cache_scheme=cache, exclude_layers=ignore)
    quantizer = ModelQuantizer(config)
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    with torch.no_grad():
        export_safetensors(quantizer.freeze(quantizer.quantize_model(model, loader)), out)
    tokenizer.save_pretrained(out)


def with_gptqmodel(model, tokenizer, scheme, ignore, batches, out):
    # Its default on two cores is one worker, and its loader refuses fewer than two.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    # Its torch packer spares compiling the C++ one.
    os.environ.setdefault("GPTQMODEL_DISABLE_PACK_EXT", "1")
    from gptqmodel import GPTQModel, QuantizeConfig

    bits, _, order = scheme.removeprefix("int").partition("-")
    config = QuantizeConfig(
        bits=int(bits),
        group_size=32,
        device="cpu",
        dynamic={f"-:{pattern}": {} for pattern in ignore if pattern != "lm_head"} or None,
        offload_to_disk=False,
        **({"desc_act": True, "act_group_aware": False} if order == "actorder" else {}),
    )
    wrapped = GPTQModel.load(model.name_or_path, config)
    rows = [{"input_ids": batch, "attention_mask": torch.ones_like(batch)} for batch in batches]
    wrapped.quantize(rows)
    wrapped.save(str(out))


BY_TOOL = {"modelopt": with_modelopt, "quark": with_quark, "gptqmodel": with_gptqmodel}
