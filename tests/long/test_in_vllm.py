"""Slow runs in real vLLM, outside CI: `scripts/test -m long`."""

import os
import subprocess
import sys

import pytest

from tests.zoo import tiny
from tests.zoo.command import defects, quantcheck

TWO_RANKS = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}


def places(report):
    assert [it for it in report["checks"] if it["status"] == "skipped"] == [], report["stdout"]
    return [it["location"]["module"] for it in defects(report)]


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_two_ranks_find_each_fault(run, tiny_model, tiny_quantized, changed, flag):
    modules = ["model.layers.0.self_attn.v_proj", "model.layers.3.mlp.down_proj"]
    broken = changed(
        tiny_quantized["w4a16"], lambda copy: [copy.multiply(it, 1.5) for it in modules]
    )
    report = run(broken, flag, "2", reference=tiny_model(), env=os.environ | TWO_RANKS)
    assert places(report) == modules


@pytest.mark.parametrize(
    ("architecture", "module"),
    [
        ("gpt2", "transformer.h.1.attn.c_proj"),
        ("gemma2", "model.layers.1.post_feedforward_layernorm"),
        ("phi3", "model.layers.1.self_attn.qkv_proj"),
    ],
)
def test_other_architectures(run, tiny_model, changed, architecture, module):
    model = tiny_model(architecture)
    report = run(changed(model, lambda copy: copy.multiply(module, 3)), reference=model)
    assert places(report) == [module]
    assert defects(report)[0]["evidence"]["blame"] != "engine"


def test_the_compiled_pass_agrees_with_eager_mode(run, tiny_model):
    report = run(tiny_model(), "--", "--no-enforce-eager", reference=tiny_model())
    assert {it["name"]: it["status"] for it in report["checks"]}["compiled"] == "ran"
    assert report["verdict"] == "pass", report["stdout"]


def test_thorough_reaches_32000_tokens(tmp_path):
    model = tiny.build("llama", tmp_path / "model", max_position_embeddings=40_000)
    report = quantcheck("compare", model, model, "--preset", "thorough", "--max-new-tokens", "4")
    assert report["verdict"] == "pass", report["stdout"]
    assert report["prompts"][-1]["tokens"] == 31_999
    assert report["logits"]["by_position"][-1]["name"] == "16384+"


def test_the_demo_passes_the_healthy_copy_and_fails_the_broken_one():
    done = subprocess.run(
        [sys.executable, "-m", "quantcheck", "demo"], capture_output=True, text=True
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "First divergent: layer 7, model.layers.7.mlp.down_proj" in done.stdout


def test_an_expert_is_probed_through_vllms_kernel(run, tiny_model, changed):
    expert, reference = "model.layers.2.mlp.experts.5", tiny_model("qwen3_moe")
    broken = changed(reference, lambda copy: copy.multiply(f"{expert}.up_proj", 1.5))
    report = run(broken, "--max-kl", "100", reference=reference)
    assert [it["location"]["module"] for it in defects(report)] == [expert], report["stdout"]
    assert [layer["routing_agreement"] for layer in report["layers"][:3]] == [1, 1, 1]
