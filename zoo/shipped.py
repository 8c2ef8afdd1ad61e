"""RTN into the formats that publishers ship and no quantizer here writes. Each edits a `Copy`."""

import re

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from torch.nn import functional

from quantcheck._checkpoint.auxiliary import auxiliary_part
from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.quantizing import quantized

_EXPERTS = r".*\.(experts\.\d+|moe)\.(w[123]|(gate|up|down)_proj)"
# Routers, gates, indexers' weights and DeltaNet's projections stay in 16 bits.
_PROJECTIONS = r".*\.(w[123]|(gate|up|down|[qkvo]|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa)"
_V4_PROJECTIONS = r".*\.(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts\.w[123])"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# No activation of a tiny model is larger.
_ACTIVATION_PEAK = 64.0


def block_fp8(copy):
    _replace(copy, _PROJECTIONS, lambda weight: _fp8(weight, (128, 128)), "weight_scale_inv")
    copy.config["quantization_config"] = _FP8 | {"modules_to_not_convert": _left_alone(copy)}


def deepseek_v4(copy):
    """Block FP8 with exponents for scales, and MXFP4 experts whose bytes are stored as int8."""

    def dense(weight):
        codes, scales = _fp8(weight, (128, 128), in_exponents=True)
        return codes, scales.view(torch.float8_e8m0fnu)

    def expert(weight):
        codes, scales = _mxfp4(weight)
        return codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)

    _replace(copy, _V4_PROJECTIONS, dense, "scale")
    _replace(copy, _EXPERTS, expert, "scale")
    copy.config |= {"expert_dtype": "fp4", "quantization_config": _FP8 | {"scale_fmt": "ue8m0"}}


def mxfp8(copy):
    _replace(
        copy, _PROJECTIONS, lambda one: _fp8(one, (1, 32), in_exponents=True), "weight_scale_inv"
    )
    copy.config["quantization_config"] = {
        "quant_method": "mxfp8",
        "ignored_layers": _left_alone(copy),
    }


def static_fp8(copy, scale="weight_scale_inv", input_scale="activation_scale"):
    """Per-tensor FP8, by default under Mistral's names for the scales."""

    def whole(weight):
        codes, scales = _fp8(weight, weight.shape)
        return codes, scales.reshape(())

    for module in _replace(copy, _PROJECTIONS, whole, scale):
        copy.tensors[f"{module}.{input_scale}"] = torch.tensor(_ACTIVATION_PEAK / 448)
    copy.config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "modules_to_not_convert": _left_alone(copy),
    }


def int4(copy, pattern=_PROJECTIONS):
    layout = Layout("int32", 4, group=32, codes="weight_packed")
    for module in _modules(copy, pattern):
        copy.replace(module, quantized(copy.tensors[f"{module}.weight"], layout, torch.bfloat16))
    _declare_compressed(copy, "pack-quantized", "int")


def int4_experts(copy):
    int4(copy, _EXPERTS)


def mxfp4_experts(copy):
    _replace(copy, _EXPERTS, _mxfp4, "weight_scale", "weight_packed")
    _declare_compressed(copy, "mxfp4-pack-quantized", "float")


def _declare_compressed(copy, format, kind):
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": 32}
    copy.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": _left_alone(copy),
    }


def _modules(copy, pattern):
    names = (name for name in copy.tensors if re.fullmatch(rf"{pattern}\.weight", name))
    return [name.removesuffix(".weight") for name in names if not auxiliary_part(name)]


def _left_alone(copy):
    plain = {
        name.removesuffix(".weight")
        for name, tensor in copy.tensors.items()
        if name.endswith(".weight") and tensor.ndim == 2 and tensor.element_size() > 1
    }
    return sorted(plain | {"lm_head"})


def _replace(copy, pattern, rounded, scale, codes="weight"):
    """Store each matching module as `rounded` gives it. Stacked experts are rounded one by one."""
    modules = _modules(copy, pattern)
    for module in modules:
        weight = copy.tensors[f"{module}.weight"].float()
        parts = zip(*map(rounded, weight), strict=True) if weight.ndim == 3 else None
        stored = map(torch.stack, parts) if parts else rounded(weight)
        copy.replace(module, dict(zip((codes, scale), stored, strict=True)))
    return modules


def _fp8(weight, block, *, in_exponents=False):
    rows, columns = weight.shape
    padded = functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    blocks = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales = blocks.abs().amax((1, 3)) / 448
    if in_exponents:
        scales = 2 ** scales.log2().ceil()
    codes = (blocks / scales[:, None, :, None]).reshape(padded.shape)[:rows, :columns]
    stored = (scales.log2() + 127).to(torch.uint8) if in_exponents else scales
    return codes.to(torch.float8_e4m3fn), stored


def _mxfp4(weight):
    blocks = weight.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = FP4_E2M1_DATA.cast_to_fp4(blocks / 2**exponents).flatten(1)
    return pack_fp4_to_uint8(codes), (exponents[..., 0] + 127).to(torch.uint8)
