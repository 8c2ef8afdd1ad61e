"""The newest families in real vLLM: in its own class, or in ours that passes state as they do."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from quantcheck._engines.discovery import find_hardware
from zoo import imitations, plugins, shipped, sparse, tiny, warm
from zoo.command import finding, places, skipped
from zoo.families.checkpoints import build_shipped

LAYERS = 4


@pytest.fixture
def compare(run, tmp_path):
    env = None if warm.can_fork() else plugins.environment(imitations, tmp_path)
    return lambda reference, quantized: run(quantized, *tiny.ANY_LOSS, reference=reference, env=env)


@pytest.fixture
def moe(tmp_path):
    sizes = {"vocab_size": 512, "num_experts": 4}
    return partial(tiny.build, "qwen3_moe", tmp_path / "moe", tiny.byte_tokenizer(), **sizes)


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("hyper-connections", "model.layers.1.self_attn.o_proj"),
        ("attention-residuals", "model.layers.1.self_attn.o_proj"),
        ("split-layers", "model.layers.1.self_attn.o_proj"),
        ("step3p5", "model.layers.1.self_attn.o_proj"),
        ("gemma4_unified", "model.language_model.layers.1.post_feedforward_layernorm"),
    ],
)
def test_kl_is_measured_and_a_fault_stays_in_its_layer(compare, changed, tmp_path, family, module):
    reference, healthy = build_shipped(family, tmp_path / family, LAYERS)
    report = compare(reference, changed(healthy, lambda copy: copy.multiply(module, 4)))
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    assert 0 < report["logits"]["kl_mean"] < 5
    errors = [layer["own_error"] for layer in report["layers"]]
    assert errors.pop(1) > 3 * max(errors)


def test_state_that_no_hook_sees_leaves_the_layers_inconclusive_and_kl_measured(
    compare, changed, moe
):
    reference = moe(layer_state="side-channel")
    report = compare(reference, changed(reference, shipped.int4_experts))
    (check,) = skipped(report)
    assert (report["verdict"], check["name"]) == ("inconclusive", "layers"), report["stdout"]
    assert "a change planted in other layers moves layer 1" in check["reason"]
    assert 0 < report["logits"]["kl_mean"] < 1


def test_mistral_3_runs_as_its_own_export_beside_mistrals(compare, changed, tmp_path):
    reference, healthy = build_shipped("mistral3", tmp_path / "mistral3", 2)
    module = "language_model.model.layers.1.mlp.down_proj"
    both = changed(healthy, lambda copy: copy.tensors[f"{module}.activation_scale"].div_(1024))
    sparse.write_shard(both / "consolidated.safetensors", {"output.weight": ("BF16", [2, 2])})
    sizes = {"dim": 64, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2, "hidden_dim": 64}
    (both / "params.json").write_text(json.dumps(sizes | {"vocab_size": 512, "head_dim": 32}))
    report = compare(reference, both)
    assert places(report) == [module], report["stdout"]
    (check,) = skipped(report)
    assert "consolidated.safetensors" in check["reason"]


def test_under_a_noise_floor_of_0_014_only_the_fault_is_named(compare, changed, moe):
    reference, module = moe(kernel_noise=0.06), "model.layers.2.mlp.experts.3.down_proj"
    report = compare(reference, changed(reference, lambda copy: copy.multiply(module, 1.5)))
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    assert report["logits"]["kl_floor"] > 0.014
    assert min(row["error"] for row in report["modules"] if row["layer"] is not None) > 0.04


@pytest.mark.skipif(
    bool(find_hardware().gpu_bytes), reason="it changes kernels that only a CPU has"
)
def test_a_weight_only_kernel_is_reported_and_hides_no_bad_scale(compare, changed, moe):
    def export(copy):
        shipped.static_fp8(copy, "weight_scale", "input_scale")
        copy.config["weight_only_kernels"] = True
        for expert in range(4):
            copy.tensors[f"model.layers.1.mlp.experts.{expert}.down_proj.input_scale"] /= 1024

    reference = moe(num_hidden_layers=2)
    report = compare(reference, changed(reference, export))
    assert (places(report), skipped(report)) == (["model.layers.1.mlp.experts"], []), report[
        "stdout"
    ]
    assert finding(report, "activation-scales")["evidence"]["fault"] == "clipped"
    # In each layer: qkv_proj, o_proj and the experts.
    assert "scales of 6 modules" in finding(report, "weight-only-kernel")["message"]


def test_a_substituted_projection_is_given_its_input_unquantized():
    from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key

    from quantcheck._engines.vllm.substitution import changing_weight, substitute_linear

    layer = torch.nn.Module()
    layer._input_quant_key, layer.quant_method = "NVFP4", SimpleNamespace(apply=None)
    for substitution in (
        substitute_linear(layer, [torch.eye(2)], [], torch.device("cpu")),
        changing_weight(layer, lambda *_: None),
    ):
        with substitution:
            assert get_input_quant_key(layer) is None
        assert get_input_quant_key(layer) == "NVFP4"
