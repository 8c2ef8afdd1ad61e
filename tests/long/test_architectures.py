"""Tiny random models of each family, in real vLLM."""

import pytest

from zoo import store, tiny
from zoo.command import defects, places, skipped

FAMILIES = ["gpt2", "gemma2", "phi3", "qwen3_5", "qwen3_vl", "qwen3_omni_moe"]
# Recipes ignore lm_head, towers, routers and DeltaNet's gates.
IGNORED = "re:.*(lm_head|visual|audio_tower|mlp.gate$|experts|in_proj_[ab]$)"


def quantized_twin(model, folder, recipe="w8a8"):
    return store.quantize(model, {recipe: folder / recipe}, options=["--ignore", IGNORED])[recipe]


def assert_healthy(report):
    assert (report["verdict"], report["first_divergent"]) == ("pass", None), report["stdout"]


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_fault_is_found_at_its_module_and_the_twin_passes(
    run, tiny_model, changed, tmp_path, architecture
):
    model, module = tiny_model(architecture), tiny.FAULTY_MODULES[architecture]
    # llm-compressor leaves GPT-2's transposed projections alone.
    twin = quantized_twin(model, tmp_path, "gptq-export" if architecture == "gpt2" else "w8a8")
    # AutoRound declares float16, which is rightly warned of.
    twin = changed(twin, lambda copy: copy.set_dtype("bfloat16"))
    assert_healthy(run(twin, *tiny.ANY_LOSS, reference=model))
    broken = changed(twin, lambda copy: copy.multiply(module, 1.5))
    report = run(broken, *tiny.ANY_LOSS, reference=model)
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    assert defects(report)[0]["evidence"]["blame"] == "weights"


def test_an_expert_that_no_prompt_reaches_is_probed_through_vllms_kernel(run, changed, tmp_path):
    model = tiny.build("qwen3_moe", tmp_path / "model", num_experts=64)
    twin = quantized_twin(model, tmp_path)
    healthy = run(twin, *tiny.ANY_LOSS, reference=model)
    assert_healthy(healthy)
    expert = f"model.layers.2.mlp.experts.{healthy['layers'][2]['unreached_experts'][0]}"
    broken = changed(twin, lambda copy: copy.multiply(f"{expert}.up_proj", 1.5))
    report = run(broken, *tiny.ANY_LOSS, reference=model)
    assert places(report) == [f"{expert}.up_proj"], report["stdout"]
    assert report["logits"]["kl_mean"] == healthy["logits"]["kl_mean"]


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "qwen3_5", "qwen3_omni_moe"])
def test_a_recording_by_transformers_serves_vllm(tiny_model, changed, recorded, architecture):
    """A reference under disk offload is recorded by transformers too."""
    model, module = tiny_model(architecture), tiny.FAULTY_MODULES[architecture]
    broken = changed(model, lambda copy: copy.multiply(module, 1.5))
    report = recorded(model, "--engine", "transformers")(broken)
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
