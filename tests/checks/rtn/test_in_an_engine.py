"""The baseline of a tiny model, against its real RTN export."""

import pytest
import torch
import transformers

from quantcheck._checks.rtn import capture
from quantcheck._engines.transformers.adapter import TransformersAdapter
from quantcheck._hooks import calls
from quantcheck._hooks.worker import Worker
from zoo import tiny


def test_the_baseline_is_near_a_real_exports_kl(compare_here, common):
    report = compare_here(*tiny.llama_and_w4a16(common / "llama-and-w4a16"))
    logits = report["logits"]
    # So small a random model depends on how each weight happens to round.
    assert 0.5 < logits["kl_rtn"] / logits["kl_mean"] < 2
    assert logits["rtn"]["by_part"].keys() == {"attention", "mlp", "floor"}
    assert logits["kl_median"] < logits["kl_p99"] <= logits["kl_p999"] <= logits["kl_max"]
    assert 0 <= logits["confident_flips"] <= 1 - logits["top1_agreement"]


@pytest.mark.parametrize("architecture", ["qwen2_moe", "gpt2"])
@torch.inference_mode()
def test_each_hook_changes_the_pass_and_leaves_the_model_as_it_was(tiny_model, architecture):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(architecture)).eval()
    worker, ids = Worker(TransformersAdapter(model)), torch.arange(10, 26)[None]
    worker.adapter.requests, worker.adapter.positions = [0], ids - 10
    before = model(ids).logits
    parts = capture.perturbable_parts(worker)
    assert ("experts" in parts) == (architecture == "qwen2_moe")
    hooks = [capture.perturb_weights(parts=[part], measures_errors=True) for part in parts]
    for hook in (*hooks, capture.round_weights(), capture.round_inputs(), capture.round_cache()):
        calls.begin_pass(worker, [16], [hook], followed=True, clears_cache=False)
        changed = model(ids).logits
        assert calls.end_pass(worker, followed=True)[0] == {}
        assert 0 < (changed - before).norm() < before.norm()
        assert torch.equal(model(ids).logits, before)
