"""Quantized experts in real vLLM, judged as finely as dense projections."""

import pytest
import torch

import quantcheck
from zoo import store, tiny
from zoo.command import defects, places, skipped

pytestmark = pytest.mark.engine

FIRST, SECOND = "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"


def assert_healthy(report):
    assert (defects(report), skipped(report)) == ([], []), report["stdout"]


@pytest.mark.parametrize("recipe", ["smoothed", "fp8-block", "mxfp4"])
def test_healthy_experts_pass_with_every_tensor_measured(run, tiny_experts, recipe):
    reference, made = tiny_experts
    report = run(made[recipe], *tiny.ANY_LOSS, reference=reference)
    assert_healthy(report)
    assert report["coverage"]["measured"] == report["coverage"]["tensors"]


def test_each_fault_is_named_by_expert_and_projection(run, tiny_experts, changed):
    def spoil(copy):
        copy.multiply(f"{FIRST}.1.up_proj", 1.5)
        copy.scales(f"{SECOND}.2.down_proj")[:, 2].zero_()
        copy.scales(f"{SECOND}.3.gate_proj")[40:42].mul_(3)

    reference, made = tiny_experts
    report = run(changed(made["w4a16"], spoil), *tiny.ANY_LOSS, reference=reference)
    found = {
        defect["location"]["module"]: defect
        for defect in defects(report)
        if defect["code"] == "weights-differ"
    }
    said = {
        f"{FIRST}.1.up_proj": "are 1.5 times",
        f"{SECOND}.2.down_proj": "group 2 (columns 64 to 95)",
        f"{SECOND}.3.gate_proj": "rows 40 to 41",
    }
    assert found.keys() == said.keys(), report["stdout"]
    for module, words in said.items():
        assert words in found[module]["message"]
        assert found[module]["evidence"]["blame"] == "weights"


def moved_from_down_into_up(copy):
    factors = 2 ** torch.randn(64, generator=torch.Generator().manual_seed(0))
    for expert in range(8):
        copy.multiply(f"{SECOND}.{expert}.up_proj", factors[:, None])
        copy.multiply(f"{SECOND}.{expert}.down_proj", 1 / factors)


def test_smoothing_inside_an_expert_is_healthy_and_hides_no_fault(
    compare_here, tiny_model, changed
):
    model = tiny_model("qwen3_moe")
    smoothed = changed(model, moved_from_down_into_up)
    assert_healthy(compare_here(model, smoothed))
    broken = changed(smoothed, lambda copy: copy.multiply(f"{SECOND}.5.up_proj", 1.2))
    (found,) = defects(compare_here(model, broken))
    assert found["location"]["module"] == f"{SECOND}.5.down_proj"
    assert found["evidence"]["tied_to"] == ["up_proj"]


@pytest.mark.long
def test_stacked_under_older_names_and_one_by_one_are_the_same_experts(
    run, tiny_model, changed, tmp_path
):
    stacked, module = (
        tiny_model("granitemoe"),
        "model.layers.2.block_sparse_moe.experts.6.gate_proj",
    )
    apart = store.quantize(
        stacked, {"w8a8": tmp_path / "w8a8"}, options=["--ignore", "re:.*router.*"]
    )["w8a8"]
    for folder in (stacked, apart):
        assert quantcheck.lint(folder, progress=False).verdict == "pass"
    report = run(
        changed(apart, lambda copy: copy.multiply(module, 1.5)), *tiny.ANY_LOSS, reference=stacked
    )
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]


def test_a_stacked_expert_is_named_by_its_number(compare_here, tiny_model, changed):
    model, module = tiny_model("granitemoe"), "model.layers.1.block_sparse_moe.input_linear"
    broken = changed(model, lambda copy: copy.tensors[f"{module}.weight"][5, 64:].mul_(1.5))
    (found,) = defects(compare_here(model, broken))
    assert found["location"]["module"] == module
    assert found["message"].startswith("In expert 5's up_proj, its weights are 1.5 times")
