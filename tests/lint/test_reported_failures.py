"""Five publicly reported failures, rebuilt at their models' shapes and names from sparse files."""

import json
import re

import pytest

from zoo import sparse
from zoo.command import codes, finding

pytestmark = pytest.mark.integration


def qwen3_5(hidden, layers, heads, kv_heads, value_heads, **more):
    family = "qwen3_5_moe" if "num_experts" in more else "qwen3_5"
    text = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "vocab_size": 248320,
        "dtype": "bfloat16",
    }
    return {
        "model_type": family,
        "architectures": [f"Qwen3_5{'Moe' * ('moe' in family)}ForConditionalGeneration"],
        "text_config": text | more,
        "vision_config": {"out_hidden_size": hidden},
    }


def awq_config(*unconverted):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    return {"quantization_config": settings | {"modules_to_not_convert": ["visual", *unconverted]}}


def pasted(fix):
    """The JSON that a fix tells the user to paste."""
    return json.loads(re.search(r"\[.*\]", fix)[0])


def assert_passes(report):
    assert (report["verdict"], set(codes(report)) - {"not-checked"}) == ("pass", set()), report[
        "stdout"
    ]


@pytest.fixture
def headers(lint):
    return lambda folder, **keywords: lint(folder, headers_only=True, **keywords)


def test_narrow_gates_on_the_plain_awq_kernel(headers, tmp_path):
    config = qwen3_5(4096, 32, 16, 4, 32, intermediate_size=12288)
    shapes = sparse.shapes_of(config)
    tensors = sparse.quantized(shapes, lambda module: sparse.awq(128))
    broken = sparse.write(tmp_path / "broken", config | awq_config(), tensors, shards=2)

    report = headers(broken, vllm_version="0.16", quantization="awq")
    assert (report["exit_code"], codes(report)) == (1, ["kernel-shape", "not-checked"])
    found = finding(report, "kernel-shape")
    assert "in_proj_ba, its 64 outputs are not a multiple of the group size" in found["message"]
    assert "plain AWQ kernel" in found["message"]
    assert len(found["evidence"]["modules"]) == 2 * 24
    assert pasted(found["fix"]) == ["linear_attn.in_proj_a", "linear_attn.in_proj_b"]

    for elsewhere in (headers(broken), headers(broken, vllm_version="0.16")):
        assert (elsewhere["verdict"], elsewhere["exit_code"]) == ("warn", 0)
        assert (
            "0.11 to 0.23 on a GPU with --quantization awq" in elsewhere["findings"][0]["message"]
        )

    left_out = tuple(pasted(found["fix"]))
    tensors = sparse.quantized(
        shapes, lambda module: not module.endswith(left_out) and sparse.awq(128)
    )
    twin = sparse.write(tmp_path / "twin", config | awq_config(*left_out), tensors)
    assert_passes(headers(twin, vllm_version="0.16", quantization="awq"))
    assert_passes(headers(twin))


def test_q_in_another_precision_than_k_and_v(headers, tmp_path):
    config = qwen3_5(5120, 64, 24, 4, 48, intermediate_size=17408)
    shapes = sparse.shapes_of(config)

    def build(name, in_fp8):
        fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
        fp8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
        groups = {
            "fp8": {
                "targets": [f"re:{in_fp8}"],
                "weights": fp8,
                "input_activations": fp8 | {"dynamic": True},
            },
            "fp4": {
                "targets": ["Linear"],
                "weights": fp4,
                "input_activations": fp4 | {"dynamic": "local"},
            },
        }
        ignore = ["lm_head", "re:.*visual.*", "re:.*in_proj_[ab]$"]
        settings = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
        settings |= {"config_groups": groups, "ignore": ignore}

        def scheme(module):
            if module.endswith(("in_proj_a", "in_proj_b")):
                return None
            return sparse.fp8_rows if re.match(in_fp8, module) else sparse.nvfp4

        whole = config | {"quantization_config": settings}
        return sparse.write(tmp_path / name, whole, sparse.quantized(shapes, scheme))

    report = headers(build("broken", r".*self_attn\.q_proj$"))
    assert (report["exit_code"], codes(report)) == (1, ["fused-mismatch"])
    assert report["first_divergent"] == {
        "layer": 3,
        "module": "model.language_model.layers.3.self_attn.q_proj",
    }
    said = report["findings"][0]["message"]
    assert "qkv_proj, so they must share one scheme" in said
    assert "q_proj as fp8, k_proj as fp4, v_proj as fp4" in said
    assert_passes(headers(build("twin", r".*self_attn\.[qkv]_proj$")))


def test_float16_for_a_bfloat16_model(headers, tmp_path):
    sizes = {"num_experts": 512, "moe_intermediate_size": 1024}
    config = qwen3_5(4096, 60, 32, 2, 64, shared_expert_intermediate_size=1024, **sizes)
    shapes = sparse.shapes_of(config)
    tensors = sparse.quantized(shapes, lambda module: ".experts." in module and sparse.awq(128))
    config |= awq_config("attn", "shared_expert")
    broken = sparse.write(tmp_path / "broken", config | {"dtype": "float16"}, tensors, shards=80)
    report = headers(broken)
    assert (report["verdict"], codes(report)) == ("warn", ["dtype-narrowed"])
    assert 'Set "dtype": "bfloat16" in config.json' in report["findings"][0]["fix"]
    assert report["run"]["quantized"]["weight_bytes"] > 200e9

    (broken / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert_passes(headers(broken))


def test_three_causes_in_a_model_cut_to_one_layer(headers, tmp_path):
    text = {"hidden_size": 2048, "num_hidden_layers": 1, "vocab_size": 152064, "head_dim": 128}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128}
    config = {
        "model_type": "qwen3_omni_moe",
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "dtype": "bfloat16",
        "enable_audio_output": False,
        "thinker_config": {"text_config": text | {"moe_intermediate_size": 768}},
    }
    settings = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "desc_act": False,
        "sym": True,
    }
    shapes, idle = sparse.shapes_of(config), (".17.", ".90.", ".101.")
    buffer = "thinker.audio_tower.positional_embedding.positional_embedding"
    tensors = sparse.quantized(
        shapes, lambda module: not any(n in module for n in idle) and sparse.gptq(128)
    )
    tensors[buffer] = ("BF16", [1500, 1280])
    broken = sparse.write(tmp_path / "broken", config | {"quantization_config": settings}, tensors)

    report = headers(broken, vllm_version="0.11")
    assert sorted(codes(report)) == ["mixed-experts", "module-list", "unexpected-tensor"]
    assert {found["severity"] for found in report["findings"]} == {"fail"}
    assert buffer in finding(report, "unexpected-tensor")["message"]
    assert "Experts 17, 90, 101 stayed in 16 bits" in finding(report, "mixed-experts")["message"]
    assert "so that every expert is reached" in finding(report, "mixed-experts")["fix"]
    listed = pasted(finding(report, "module-list")["fix"])
    assert "self_attn.qkv_proj" in listed
    assert report["run"]["not_exercised"] == ["the audio tower", "the vision tower"]

    today = finding(headers(broken), "module-list")
    assert (today["severity"], today["evidence"]["holds_for"]) == ("warn", "vLLM 0.11")

    config["quantization_config"] = settings | {"modules_in_block_to_quantize": listed}
    twin = sparse.write(
        tmp_path / "twin", config, sparse.quantized(shapes, lambda _: sparse.gptq(128))
    )
    for release in ("0.11", "0.32", "0.35"):
        assert_passes(headers(twin, vllm_version=release))


def test_fp8_blocks_split_over_too_many_ranks(headers, tmp_path):
    text = {"hidden_size": 4096, "num_hidden_layers": 94, "vocab_size": 151936, "head_dim": 128}
    text |= {"num_attention_heads": 64, "num_key_value_heads": 4, "num_experts": 128}
    config = {
        "model_type": "qwen3_vl_moe",
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "text_config": text | {"moe_intermediate_size": 1536, "dtype": "bfloat16"},
        "tie_word_embeddings": False,
    }
    tensors = sparse.quantized(sparse.shapes_of(config), lambda _: sparse.fp8_blocks)
    for name in [name for name in tensors if ".experts." in name]:
        experts, rows, columns = shape = tensors[name][1]
        tensors[name] = ("F8_E4M3", shape)
        tensors[f"{name}_scale_inv"] = ("F32", [experts, rows // 128, columns // 128])
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": sorted({name.rpartition(".")[0] for name in tensors if "visual" in name}),
    }
    model = sparse.write(
        tmp_path / "model", config | {"quantization_config": settings}, tensors, 24
    )

    report = headers(model, vllm_version="0.12", tensor_parallel_size=8)
    assert (report["exit_code"], codes(report)) == (1, ["tensor-parallel"])
    assert "192 inner channels" in report["findings"][0]["message"]
    works = {
        (row["tensor_parallel_size"], row["expert_parallel"])
        for row in report["parallel"]
        if row["works"]
    }
    assert works == {(n, False) for n in (1, 2, 4)} | {(n, True) for n in (1, 2, 4, 8, 16)}

    for advised in (report, headers(model, tensor_parallel_size=8), headers(model)):
        found = finding(advised, "tensor-parallel")
        assert found["severity"] == ("fail" if advised is report else "warn")
        assert found["evidence"]["holds_for"] == "vLLM 0.11 to 0.28"
        assert "--tensor-parallel-size 1, 2, 4. Or add --enable-expert-parallel" in found["fix"]

    assert_passes(headers(model, vllm_version="0.12", tensor_parallel_size=4))
    assert_passes(headers(model, vllm_version="0.12", engine_args="-tp 8 --enable-expert-parallel"))
