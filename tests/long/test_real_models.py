"""Trained models other than the one that the thresholds were set on, in real vLLM."""

import pytest

from quantcheck._checkpoint.locate import locate
from zoo import store
from zoo.command import defects, places, skipped

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.mark.parametrize(
    ("model", "recipe", "module"),
    [
        (GPT2, "gptq-export", "transformer.h.7.mlp.c_proj"),
        (SMOL, "gptq", "model.layers.20.self_attn.v_proj"),
    ],
)
def test_int4_has_no_defect_and_a_fault_is_found(quickly, changed, tmp_path, model, recipe, module):
    twin = store.quantize(locate(model).folder, {recipe: tmp_path / "twin"})[recipe]
    healthy = quickly("compare", model, twin, "--preset", "quick")
    assert (healthy["exit_code"], defects(healthy), skipped(healthy)) == (0, [], []), healthy[
        "stdout"
    ]
    broken = changed(twin, lambda copy: copy.multiply(module, 1.5))
    report = quickly("compare", model, broken, "--preset", "quick")
    assert places(report) == [module], report["stdout"]
