"""`--quantization` on 16-bit weights, and algorithms that vLLM lacks."""

import json

import pytest
import torch

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.quantizing import quantized
from quantcheck._lint.module_map import ModuleMap
from quantcheck._lint.online import online_schemes
from quantcheck._options.flags import EngineFlags
from zoo.command import codes, finding, places

FP8, INT8 = "fp8 weights, fp8 activations", "int8 weights"
MXFP4 = "fp4/32 weights, fp4/32 activations"
ATTENTION, EXPERTS = "model.layers.1.self_attn.k_proj", "model.layers.1.mlp.experts"


def as_modelopt(algorithm):
    def change(copy):
        copy.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}

    return change


@pytest.mark.parametrize(
    "method", ["gptq", "awq", "modelopt", "modelopt_fp4", "compressed-tensors", "quark", "online"]
)
def test_a_method_that_needs_a_quantized_checkpoint_is_rejected(lint, tiny_model, method):
    report = lint(tiny_model(), quantization=method)
    assert report["verdict"] == "fail"
    assert f"--quantization {method} " in finding(report, "config-rejected")["message"]


@pytest.mark.parametrize("method", ["int8_per_channel_weight_only", "experts_int8"])
def test_a_method_for_experts_quantizes_nothing_in_a_dense_model(lint, tiny_model, method):
    dense = lint(tiny_model(), quantization=method)
    assert (dense["verdict"], codes(dense)) == ("fail", ["nothing-quantized"])
    assert lint(tiny_model("qwen3_moe"), quantization=method)["verdict"] == "pass"


def test_online_fp8_passes_on_16_bit_weights_and_not_on_quantized_ones(lint, tiny_model, changed):
    assert codes(lint(tiny_model(), quantization="fp8_per_tensor")) == []
    quantized = changed(tiny_model(), lambda copy: copy.in_int8(".*_proj"))
    report = lint(quantized, quantization="fp8_per_tensor")
    assert "contradicts" in finding(report, "config-rejected")["message"]


@pytest.mark.parametrize(
    ("method", "config", "expected"),
    [
        ("fp8", {}, (FP8, FP8)),
        ("int8_per_channel_weight_only", {}, (None, INT8)),
        ("nvfp4_weight_only", {}, ("fp4/16 weights", None)),
        ("fp8_per_block", {"moe": "mxfp4"}, (FP8, MXFP4)),
        ("fp8_per_block", {"ignore": ["*.self_attn.*"]}, (None, FP8)),
        ("online", {"linear": {"weight": "fp8_per_block_static"}}, (FP8, None)),
        ("online", {"targets": {"re:.*experts": "mxfp4"}}, (None, MXFP4)),
    ],
)
def test_each_module_gets_the_scheme_that_vllm_gives_it(tiny_model, method, config, expected):
    checkpoint = read_checkpoint(locate(str(tiny_model("qwen3_moe"))))
    flags = EngineFlags(quantization=method, extra=("--quantization-config", json.dumps(config)))
    schemes = online_schemes(ModuleMap(checkpoint, read_format(checkpoint), None), flags)
    named = {module: str(scheme) for module, scheme in schemes.items()}
    assert (named.get(ATTENTION), named.get(EXPERTS)) == expected
    assert not {"lm_head", "model.embed_tokens"} & named.keys()


def test_the_installed_vllms_methods_cover_the_same_modules(tiny_model):
    from vllm.config.quantization import _ONLINE_SHORTHANDS

    checkpoint = read_checkpoint(locate(str(tiny_model("qwen3_moe"))))
    module_map = ModuleMap(checkpoint, read_format(checkpoint), None)
    for method, theirs in _ONLINE_SHORTHANDS.items():
        ours = online_schemes(module_map, EngineFlags(quantization=method))
        if ours is not None:
            assert (ATTENTION in ours, EXPERTS in ours) == (bool(theirs.linear), bool(theirs.moe))


@pytest.mark.parametrize(
    ("algorithm", "release"),
    [
        ("W8A8_SQ_PER_CHANNEL", "0.32"),
        ("W8A8_SQ_PER_CHANNEL", "0.35"),
        ("W4A16_AWQ", "0.32"),
        ("W4A8_NVFP4_FP8", "0.32"),
        ("INT8_PB_WO", "0.32"),
    ],
)
def test_a_modelopt_algorithm_that_vllm_lacks_is_rejected(
    lint, tiny_model, changed, algorithm, release
):
    report = lint(changed(tiny_model(), as_modelopt(algorithm)), vllm_version=release)
    assert report["verdict"] == "fail"
    assert algorithm in finding(report, "config-rejected")["message"]


def test_one_that_a_later_release_may_serve_is_not(lint, tiny_model, changed):
    report = lint(changed(tiny_model(), as_modelopt("W6A16")), vllm_version="0.37")
    assert report["verdict"] == "inconclusive"
    assert "judged 0.37 as the nearest" in " ".join(report["stdout"].split())


@pytest.mark.parametrize(
    ("algorithm", "layout"),
    [("INT8_PB_WO", Layout("int8", 8, group=32)), ("W8A16_FP8", Layout("fp8", 8))],
)
def test_modelopts_weight_only_formats_are_read_to_the_last_weight(
    lint, tiny_model, changed, algorithm, layout
):
    def export(copy):
        as_modelopt(algorithm)(copy)
        copy.quantization.update(group_size=32, exclude_modules=["lm_head"])
        for name in [name for name in copy.tensors if name.endswith("_proj.weight")]:
            weight = copy.tensors[name]
            is_whole = layout.packing == "fp8"
            parts = quantized(weight.view(1, -1) if is_whole else weight, layout, torch.float32)
            parts["weight"] = parts["weight"].view_as(weight)
            copy.replace(name.removesuffix(".weight"), parts)

    healthy, module = changed(tiny_model(), export), "model.layers.1.mlp.down_proj"
    options = {"reference": tiny_model(), "vllm_version": "0.36"}
    assert lint(healthy, **options)["verdict"] == "pass"
    assert places(lint(changed(healthy, lambda copy: copy.multiply(module, 1.2)), **options)) == [
        module
    ]
    assert "config-rejected" in codes(lint(healthy, vllm_version="0.34"))


def test_vllm_takes_modelopts_method_whatever_the_flag_says(tiny_model, changed):
    checkpoint = read_checkpoint(locate(str(changed(tiny_model(), as_modelopt("FP8")))))
    assert read_format(checkpoint, forced="fp8").problems == []


WEIGHTS = {"num_bits": 8, "type": "int", "strategy": "channel"}
GROUPS = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GROUPS | {"ignore": ["re:.*"]}, ["nothing-quantized"]),
        (GROUPS | {"ignore": ["lm_head"]}, ["scheme-mismatch"]),
        ({"transform_config": {"config_groups": {}}}, []),
    ],
    ids=["all ignored", "not compressed", "rotations alone"],
)
def test_a_config_that_has_targets_must_reach_a_module(lint, tiny_model, changed, config, expected):
    def declare(copy):
        copy.config["quantization_config"] = config | {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
        }

    assert sorted({*codes(lint(changed(tiny_model(), declare)))}) == expected
