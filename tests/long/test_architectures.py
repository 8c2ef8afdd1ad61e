"""Tiny random models of each family, in real vLLM."""

import pytest

from tests.zoo import tiny
from tests.zoo.command import defects, places, skipped

FAMILIES = ["gpt2", "gemma2", "phi3", "qwen3_5", "qwen3_vl", "qwen3_omni_moe"]


def assert_healthy(report):
    assert (report["verdict"], report["first_divergent"]) == ("pass", None), report["stdout"]


@pytest.mark.parametrize("architecture", FAMILIES)
def test_a_fault_is_found_at_its_module_and_the_twin_passes(run, tiny_model, changed, architecture):
    model, module = tiny_model(architecture), tiny.FAULTY_MODULES[architecture]
    assert_healthy(run(model, reference=model))
    report = run(changed(model, lambda copy: copy.multiply(module, 1.5)), reference=model)
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    # A tensor that is stored fused or transposed is not worked out again from the files.
    blame = "unknown" if architecture in ("gpt2", "phi3") else "weights"
    assert defects(report)[0]["evidence"]["blame"] == blame


def test_an_expert_that_no_prompt_reaches_is_probed_through_vllms_kernel(run, changed, tmp_path):
    model = tiny.build("qwen3_moe", tmp_path / "model", num_experts=64)
    healthy = run(model, reference=model)
    assert_healthy(healthy)
    expert = f"model.layers.2.mlp.experts.{healthy['layers'][2]['unreached_experts'][0]}"
    report = run(changed(model, lambda it: it.multiply(f"{expert}.up_proj", 1.5)), reference=model)
    assert (places(report), report["logits"]["kl_mean"]) == ([expert], 0), report["stdout"]


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "qwen3_5", "qwen3_omni_moe"])
def test_a_recording_by_transformers_serves_vllm(tiny_model, changed, recorded, architecture):
    """As one that was streamed must."""
    model, module = tiny_model(architecture), tiny.FAULTY_MODULES[architecture]
    broken = changed(model, lambda copy: copy.multiply(module, 1.5))
    report = recorded(model, "--engine", "transformers")(broken)
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
