"""Exploring and repairing in real vLLM."""

import random

import psutil
import pytest

import quantcheck
from tests.report import notebook
from zoo import faults, short, store

OPTIONS = short.KEYWORDS | {"engine": "vllm"}


def test_float16_overflow_is_repaired_with_no_reference(small, changed, tmp_path):
    broken = changed(small["w8a8"], lambda copy: faults.overflows_float16(copy, random.Random(0)))
    report = quantcheck.repair(broken, out=tmp_path / "out", **OPTIONS)
    assert (report.exit_code, report.run.dtype) == (0, "bfloat16"), report
    assert [change.finding for change in report.repair.changes] == ["fp16-overflow"]


@pytest.mark.parametrize(
    ("model", "recipe"),
    [(store.MODEL, "rotated"), (store.MODEL, "smoothed"), (store.PYTHIA, "w4a16")],
)
def test_with_every_layer_restored_it_is_the_reference(model, recipe):
    with quantcheck.explore(model, store.quantized(recipe, model=model)[recipe], **OPTIONS) as lab:
        every = lab.restore("layers.*")
    assert every.kl < 0.25 * every.kl_before


def test_an_online_rotation_is_declined_and_an_error_ends_the_engines():
    recipe, before = "spin:R1,R2,R4:hadamard:64", set(psutil.Process().children())
    lab = quantcheck.explore(store.MODEL, store.quantized(recipe)[recipe], **OPTIONS)
    with pytest.raises(quantcheck.QuantcheckError, match="a rotation runs beside"), lab:
        assert lab.restore("self_attn").kl < lab.restore("layers.0.self_attn").kl
        assert lab.prompt("Why?").kl > 0
        lab.restore("layers.3.mlp.down_proj")
    assert set(psutil.Process().children()) <= before


def test_the_notebook_as_it_is_written(tmp_path):
    ran = notebook.run(tmp_path)
    notebook.check(ran, tmp_path)
    outputs = (output for cell in ran.cells for output in cell.get("outputs", []))
    assert not [output for output in outputs if "name" in output]


@pytest.mark.parametrize("ranks", [1, 2])
def test_restored_experts_round_as_the_references_do(tiny_experts, monkeypatch, ranks):
    if ranks > 1:
        monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "0|1")
    models = (tiny_experts[0], tiny_experts[1]["w4a16"])
    with quantcheck.explore(*models, **OPTIONS, tensor_parallel_size=ranks) as lab:
        assert lab.restore("layers.*").kl == 0
        assert lab.restore("self_attn").kl > lab.restore("self_attn", "layers.0").kl > 0


def test_experts_that_meet_a_budget_are_written_as_they_were_tried(tiny_experts, tmp_path):
    models = (tiny_experts[0], tiny_experts[1]["w4a16"])
    with quantcheck.explore(*models, **OPTIONS) as lab:
        budget = 0.9 * lab.restore("self_attn").kl
    report = quantcheck.repair(*models, out=tmp_path / "out", max_kl=budget, **OPTIONS)
    assert [module for module in report.repair.kept if module.endswith("experts")], report
    (step,) = (step for step in report.repair.steps if step.groups == report.repair.groups)
    assert (report.verdict, report.logits.kl_mean) == ("pass", pytest.approx(step.kl, rel=0.001))
