"""Formats and architectures for which no small real checkpoint can be made here."""

import json

import pytest

from zoo import sparse
from zoo.command import codes, finding

SIZES = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "dtype": "bfloat16"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LAYER = "model.layers.1"


def config_for(family, name, **more):
    return SIZES | {"model_type": family, "architectures": [f"{name}ForCausalLM"]} | more


MOE = config_for("qwen3_moe", "Qwen3Moe", mlp_only_layers=[0], **EXPERTS)


def compressed(storage, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    settings = {"quant_method": "compressed-tensors", "format": storage, "ignore": ["lm_head"]}
    return settings | {"config_groups": {"group_0": group}}


FP8 = {"num_bits": 8, "type": "float"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}


def wider_down(module):
    return sparse.gptq(64, bits=8) if module == "model.layers.0.mlp.down_proj" else sparse.gptq(128)


def without_attention(scheme):
    return lambda module: "self_attn" not in module and scheme


def quark(weight, inputs=None):
    scheme = {"weight": weight, "input_tensors": inputs}
    settings = {"quant_method": "quark", "exclude": ["lm_head"], "export": {"kv_cache_group": []}}
    return settings | {"global_quant_config": scheme}


QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
# name: (the quantization config, or ModelOpt's own file; each module's scheme)
FORMATS = {
    "fp8 per tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda _: sparse.fp8_static,
    ),
    "fp8 blocks": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        lambda _: sparse.fp8_blocks,
    ),
    "compressed-tensors fp8 blocks": (
        compressed("float-quantized", FP8 | {"strategy": "block", "block_structure": [128, 128]}),
        lambda _: lambda n, k: sparse.fp8_blocks(n, k, "weight_scale"),
    ),
    "compressed-tensors static fp8": (
        compressed("float-quantized", FP8, FP8),
        lambda _: sparse.fp8_static,
    ),
    "mxfp4": (
        compressed("mxfp4-pack-quantized", FP8 | {"num_bits": 4, "group_size": 32}),
        lambda _: sparse.mxfp4,
    ),
    "modelopt fp8": (
        {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
        lambda _: sparse.fp8_static,
    ),
    "modelopt nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*"]},
        without_attention(sparse.modelopt_nvfp4),
    ),
    "modelopt mixed": (
        {
            "quantization": {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    f"{LAYER}.mlp.experts": {"quant_algo": "NVFP4"},
                    f"{LAYER}.self_attn.o_proj": {"quant_algo": "FP8"},
                },
            }
        },
        lambda module: (
            sparse.fp8_static
            if module == f"{LAYER}.self_attn.o_proj"
            else "experts" in module and sparse.modelopt_nvfp4
        ),
    ),
    "quark fp8": (quark(QUARK_FP8, QUARK_FP8), lambda _: sparse.fp8_static),
    "quark mxfp4": (quark({"dtype": "fp4", "group_size": 32}), lambda _: sparse.quark_mxfp4),
    "quark uint4": (quark({"dtype": "uint4", "group_size": 32}), lambda _: sparse.quark_uint4),
    "gptq dynamic": (
        GPTQ | {"dynamic": {r"+:.*\.0\.mlp\.down": {"bits": 8, "group_size": 64}}},
        wider_down,
    ),
    "gptq skipping": (
        GPTQ | {"dynamic": {"-:.*self_attn": {}}},
        without_attention(sparse.gptq(128)),
    ),
    "auto-round": (
        ROUND | {"extra_config": {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}}},
        wider_down,
    ),
    "auto-round patterns": (
        ROUND
        | {
            "packing_format": "auto_round:auto_awq",
            "extra_config": {".*self_attn.*": {"bits": 16}},
        },
        without_attention(sparse.awq(128)),
    ),
}


@pytest.fixture(scope="module")
def shapes():
    return sparse.shapes_of(MOE)


def write(folder, settings, tensors, config=MOE):
    if "quantization" not in settings:
        return sparse.write(folder, config | {"quantization_config": settings}, tensors)
    sparse.write(folder, config, tensors)
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_passes_whole_and_fails_without_a_scale(lint, shapes, tmp_path, name):
    settings, scheme_of = FORMATS[name]
    tensors = sparse.quantized(shapes, scheme_of)
    report = lint(write(tmp_path / "whole", settings, tensors), headers_only=True)
    assert (report["verdict"], codes(report)) == ("pass", []), report["stdout"]
    module = f"{LAYER}.mlp.experts.2.down_proj"
    del tensors[next(key for key in tensors if key.startswith(module) and "scale" in key)]
    report = lint(write(tmp_path / "broken", settings, tensors), headers_only=True)
    assert (codes(report), report["first_divergent"]["module"]) == (["missing-tensor"], module)


@pytest.mark.parametrize(
    "name", ["fp8 blocks", "mxfp4", "modelopt fp8", "quark fp8", "gptq skipping", "auto-round"]
)
def test_pasting_the_fix_for_unlisted_modules_repairs_them(lint, shapes, tmp_path, name):
    settings, scheme_of = FORMATS[name]
    settings = json.loads(json.dumps(settings))
    tensors = sparse.quantized(
        shapes,
        lambda module: "o_proj" not in module and "experts" not in module and scheme_of(module),
    )
    report = lint(
        write(tmp_path / "broken", settings, tensors), headers_only=True, vllm_version="0.32"
    )
    key, _, entries = (
        finding(report, "scheme-mismatch")["fix"].removeprefix('Add to "').partition('"')
    )
    addition, own = json.loads(entries.partition(": ")[2]), settings.get("quantization", settings)
    own[key] = (
        own.get(key, {}) | addition if isinstance(addition, dict) else own.get(key, []) + addition
    )
    fixed = lint(
        write(tmp_path / "fixed", settings, tensors), headers_only=True, vllm_version="0.32"
    )
    assert fixed["verdict"] == "pass", fixed["stdout"]


def test_torchao_is_for_dense_projections(lint, shapes, tmp_path):
    kind = {
        "_type": "Int8WeightOnlyConfig",
        "_data": {"granularity": {"_type": "PerRow", "_data": {}}},
    }
    settings = {"quant_method": "torchao", "quant_type": {"default": kind}}

    def linted(name, is_quantized, **more):
        tensors = sparse.quantized(
            shapes, lambda module: is_quantized(module) and sparse.torchao_int8
        )
        return lint(write(tmp_path / name, settings | more, tensors), headers_only=True)

    assert linted("dense", lambda module: "experts" not in module)["verdict"] == "pass"
    assert codes(linted("all", lambda _: True)) == ["scheme-mismatch"]
    (unlisted,) = linted("unlisted", lambda module: "self_attn" in module)["findings"]
    entries = json.loads(unlisted["fix"].partition(": ")[2])
    fixed = linted("fixed", lambda module: "self_attn" in module, modules_to_not_convert=entries)
    assert fixed["verdict"] == "pass", fixed["stdout"]
    kind["_type"] = "Int4WeightOnlyConfig"
    assert linted("other", lambda module: "experts" not in module)["verdict"] == "inconclusive"


def test_gpt_oss_is_read_as_it_is_published(lint, tmp_path):
    config = config_for("gpt_oss", "GptOss", num_local_experts=4, max_position_embeddings=131072)
    tensors, settings = {}, {"quant_method": "mxfp4"}
    for name, shape in sparse.shapes_of(config).items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = [shape[0], shape[2], shape[1] // 32]
            tensors |= {f"{name}_blocks": ("U8", [*blocks, 16]), f"{name}_scales": ("U8", blocks)}
        else:
            tensors[name] = ("BF16", shape)
    report = lint(write(tmp_path / "whole", settings, tensors, config), headers_only=True)
    assert (report["verdict"], report["run"]["format"]) == ("pass", "fp4/32 weights")
    del tensors[f"{LAYER}.mlp.experts.down_proj_scales"]
    report = lint(write(tmp_path / "broken", settings, tensors, config), headers_only=True)
    assert codes(report) == ["missing-tensor"]
    assert report["first_divergent"]["module"] == f"{LAYER}.mlp.experts.down_proj"


@pytest.mark.parametrize(("family", "found"), [("kimi_k25", []), ("novel", ["scheme-mismatch"])])
def test_a_tower_that_vllm_never_quantizes_need_not_be_listed(
    lint, shapes, tmp_path, family, found
):
    config = {"model_type": family, "text_config": MOE}
    whole = shapes | {"vision_tower.encoder.blocks.0.wqkv.weight": [384, 128]}
    settings, scheme_of = FORMATS["mxfp4"]
    model = write(tmp_path / "model", settings, sparse.quantized(whole, scheme_of), config)
    report = lint(model, headers_only=True)
    assert [code for code in codes(report) if code == "scheme-mismatch"] == found


def test_an_unknown_format_or_architecture_is_never_a_pass(lint, shapes, tmp_path):
    tensors = sparse.quantized(
        shapes,
        lambda _: lambda n, k: {"weight": ("U8", [n * k // 2, 1]), "weight.absmax": ("F32", [n])},
    )
    report = lint(
        write(tmp_path / "format", {"quant_method": "bitsandbytes"}, tensors), headers_only=True
    )
    assert (report["verdict"], report["exit_code"], codes(report)) == ("inconclusive", 2, [])
    assert "does not know the format bitsandbytes" in report["stdout"]

    novel = MOE | {"model_type": "novel"}
    tensors = sparse.quantized(shapes, lambda _: sparse.gptq(128))
    model = write(tmp_path / "architecture", GPTQ, tensors, novel)
    report = lint(model, headers_only=True)
    assert (report["verdict"], codes(report)) == ("inconclusive", [])
    assert "the architecture novel is not known" in report["stdout"]
    reference = sparse.write(
        tmp_path / "reference", novel, sparse.quantized(shapes, lambda _: None)
    )
    assert lint(model, reference=reference, headers_only=True)["verdict"] == "pass"


def test_a_limit_of_other_releases_warns_with_their_range(lint, shapes, tmp_path):
    tensors = sparse.quantized(shapes, lambda _: sparse.gptq(128))
    model = write(tmp_path / "model", GPTQ | {"desc_act": True}, tensors)
    verdicts = {
        release: lint(model, headers_only=True, vllm_version=release)
        for release in ("0.29.1", "v0.30", "1.0")
    }
    assert [report["verdict"] for report in verdicts.values()] == ["warn", "fail", "fail"]
    assert "only on vLLM 0.30 and later" in verdicts["0.29.1"]["findings"][0]["message"]
    assert "not-checked" in codes(verdicts["1.0"])


def test_a_lost_mtp_head_is_reported(lint, shapes, tmp_path):
    plain = sparse.quantized(shapes, lambda _: None)
    reference = sparse.write(
        tmp_path / "reference", MOE, plain | {"mtp.fc.weight": ("BF16", [8, 8])}
    )
    assert lint(reference, headers_only=True)["run"]["not_exercised"] == ["the draft head"]
    report = lint(
        sparse.write(tmp_path / "model", MOE, plain), reference=reference, headers_only=True
    )
    assert (report["verdict"], codes(report)) == ("warn", ["draft-head-lost", "missing-tensor"])


@pytest.mark.parametrize(
    "config",
    [
        config_for("llama", "Llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
        config_for("mistral", "Mistral", head_dim=64),
        config_for("qwen2", "Qwen2"),
        config_for("qwen3", "Qwen3", attention_bias=True),
        MOE,
    ],
    ids=lambda config: config["model_type"],
)
def test_an_unexpected_tensor_is_a_certain_crash_in_the_best_known_classes(lint, tmp_path, config):
    tensors = sparse.quantized(sparse.shapes_of(config), lambda _: None)
    whole = lint(sparse.write(tmp_path / "whole", config, tensors), headers_only=True)
    assert whole["verdict"] == "pass", whole["stdout"]
    tensors["model.adapter.weight"] = ("BF16", [8, 8])
    report = lint(sparse.write(tmp_path / "extra", config, tensors), headers_only=True)
    found = finding(report, "unexpected-tensor")
    assert (found["severity"], found["evidence"]["effect"]) == ("fail", "crash")


@pytest.mark.parametrize(
    "config",
    [
        config_for("mixtral", "Mixtral", num_local_experts=4),
        config_for("phi3", "Phi3", pad_token_id=0),
        config_for("gemma3_text", "Gemma3", head_dim=128),
        config_for(
            "deepseek_v3",
            "DeepseekV3",
            n_routed_experts=8,
            first_k_dense_replace=1,
            num_key_value_heads=4,
        ),
    ],
    ids=lambda config: config["model_type"],
)
def test_other_architectures_come_from_transformers(lint, tmp_path, config):
    settings, scheme_of = FORMATS["fp8 blocks"]
    tensors = sparse.quantized(sparse.shapes_of(config), scheme_of)
    report = lint(write(tmp_path / "whole", settings, tensors, config), headers_only=True)
    assert report["verdict"] == "pass", report["stdout"]
    del tensors[f"{LAYER}.input_layernorm.weight"]
    report = lint(write(tmp_path / "broken", settings, tensors, config), headers_only=True)
    assert report["first_divergent"] == {"layer": 1, "module": f"{LAYER}.input_layernorm"}
