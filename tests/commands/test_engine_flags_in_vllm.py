"""`compare` on two tensor-parallel ranks, and with an FP8 KV cache, in real vLLM."""

import pytest

from tests.commands import second_rank_fault
from zoo import faults, plugins, tiny
from zoo.command import defects, finding, skipped

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def models(common):
    return tiny.llama_and_w4a16(common / "llama-and-w4a16")


def test_two_ranks_tell_a_bad_scale_from_a_fault_on_one_rank(run, models, changed, tmp_path):
    reference, w4a16 = models
    bad_scale = "model.layers.1.self_attn.v_proj"
    broken = changed(w4a16, lambda copy: copy.multiply(bad_scale, 1.5))
    env = plugins.environment(second_rank_fault, tmp_path) | {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}
    report = run(broken, "--tensor-parallel-size", 2, reference=reference, env=env)
    assert (report["exit_code"], skipped(report)) == (1, []), report["stdout"]
    assert report["first_divergent"] == {"layer": 1, "module": bad_scale}
    blames = {(found["location"]["layer"], found["evidence"]["blame"]) for found in defects(report)}
    assert blames == {(1, "weights"), (second_rank_fault.LAYER, "engine")}, report["stdout"]
    gains = {module["module"]: module["gain"] for module in report["modules"]}
    assert gains.pop(bad_scale) == pytest.approx(1.5, abs=0.05)
    # Rank 1 holds half of these projections' outputs, and doubles them.
    for name in ("gate_proj", "up_proj"):
        gain = gains.pop(f"model.layers.{second_rank_fault.LAYER}.mlp.{name}")
        assert gain == pytest.approx(1.5, abs=0.1)
    assert list(gains.values()) == pytest.approx([1] * len(gains), abs=0.05)
    assert len(gains) >= 8 * 7 - 3


def test_an_fp8_kv_cache_costs_some_kl_and_is_no_defect(run, models):
    reference, _ = models
    # This backend calls its attention layers' `forward` past any hook.
    backend = ("--", "--model-impl", "transformers")
    report = run(reference, "--kv-cache-dtype", "fp8", *backend, reference=reference)
    assert (report["exit_code"], defects(report), skipped(report)) == (0, [], []), report["stdout"]
    assert report["run"]["kv_cache_dtype"] == "fp8"
    # The weights are the reference's, so with a 16-bit cache KL would be 0.
    logits = report["logits"]
    assert max(1e-3, 2 * logits["kl_floor"]) < logits["kl_mean"] < 0.25
    assert logits["rtn"]["by_part"].keys() == {"kv_cache", "floor"}
    assert 0.2 < logits["kl_rtn"] / logits["kl_mean"] < 2


def test_bad_fp8_kv_cache_scales_are_blamed_after_a_rerun(run, models, changed):
    reference, w4a16 = models
    broken = changed(w4a16, lambda copy: faults.tiny_cache_scales(copy, None))
    report = run(broken, reference=reference)
    cause = finding(report, "kv-cache-corrupts")
    assert (report["exit_code"], cause["evidence"]["verified"]) == (1, True), report["stdout"]
    assert "--kv-cache-dtype bfloat16" in cause["fix"]
