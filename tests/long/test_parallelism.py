"""Two ranks give what one does, in real vLLM."""

import os
import random

import pytest
import torch

from tests.engines import fused_kernels
from zoo import faults, plugins, store
from zoo.command import places, skipped
from zoo.editing import Copy

TWO_RANKS = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}
FAULTS = ["model.layers.0.self_attn.v_proj", "model.layers.3.mlp.down_proj"]


@pytest.fixture(scope="module")
def outcomes(run, tiny_model, tiny_quantized, tmp_path_factory):
    """The reports for a healthy and a broken model, under some flags."""
    copy = Copy(tiny_quantized["w4a16"])
    for module in FAULTS:
        copy.multiply(module, 1.5)
    models = (tiny_quantized["w4a16"], copy.save(tmp_path_factory.mktemp("broken") / "model"))
    return lambda *flags, env=None: [
        run(model, *flags, reference=tiny_model(), env=env) for model in models
    ]


@pytest.fixture(scope="module")
def one_rank(outcomes):
    return outcomes()


def assert_alike(reports, one_rank):
    assert [places(report) for report in reports] == [[], FAULTS], reports[0]["stdout"]
    for report, expected in zip(reports, one_rank, strict=True):
        assert skipped(report) == []
        assert report["verdict"] == expected["verdict"]
        assert report["first_divergent"] == expected["first_divergent"]


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_two_ranks_give_the_same_verdict_and_place(outcomes, one_rank, flag):
    before = set(os.listdir("/dev/shm"))
    assert_alike(outcomes(flag, "2", env=os.environ | TWO_RANKS), one_rank)
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("recorded_on", ["1", "2"])
def test_fused_kernels_on_two_ranks_hide_no_fault_and_raise_no_alarm(
    run, tiny_model, changed, tmp_path, recorded_on
):
    corrupted = ["model.layers.1.mlp.experts.6.up_proj", "model.layers.3.self_attn.k_proj"]

    def smooth_and_corrupt(copy):
        factors = 2 ** torch.randn(128, generator=torch.Generator().manual_seed(0))
        copy.multiply("model.layers.2.input_layernorm", factors)
        for name in "qkv":
            copy.multiply(f"model.layers.2.self_attn.{name}_proj", 1 / factors)
        for module in corrupted:
            copy.multiply(module, 1.5)

    model = tiny_model("qwen3_moe")
    env = plugins.environment(fused_kernels, tmp_path) | TWO_RANKS
    flags = ["-tp", "2", "--ref-args", f"-tp {recorded_on}", "--no-cache"]
    report = run(changed(model, smooth_and_corrupt), *flags, reference=model, env=env)
    assert (places(report), skipped(report)) == (corrupted, []), report["stdout"]


def test_a_trained_moe_on_two_ranks_is_judged_as_on_one(recorded, changed):
    healthy = store.quantized("w8a8", model=store.GRANITE)["w8a8"]
    copy = Copy(healthy)
    place = faults.scaled(1.5, faults.any_expert)(copy, random.Random(0))
    models = (healthy, changed(healthy, lambda broken: broken.tensors.update(copy.tensors)))
    compare = recorded(store.GRANITE)
    on_one = [compare(model) for model in models]
    on_two = [compare(model, "-tp", "2", env=os.environ | TWO_RANKS) for model in models]
    for reports in (on_one, on_two):
        assert [places(report) for report in reports] == [[], place], reports[0]["stdout"]
        assert [skipped(report) for report in reports] == [[], []]
    assert [report["verdict"] for report in on_two] == [report["verdict"] for report in on_one]
