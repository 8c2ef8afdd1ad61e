"""`explore` with its real worker processes, each holding one model in vLLM."""

import psutil
import pytest

import quantcheck
from zoo import short, tiny

pytestmark = pytest.mark.integration


def test_the_workers_answer_survive_a_bad_request_and_end_on_close(common, changed):
    reference, w4a16 = tiny.llama_and_w4a16(common / "llama-and-w4a16")
    broken = changed(w4a16, lambda copy: copy.multiply("model.layers.1.mlp.down_proj", -30))
    before = set(psutil.Process().children())
    with quantcheck.explore(reference, broken, engine="vllm", **short.KEYWORDS) as lab:
        view = lab.prompt("Why is the sea salt?")
        workers = set(psutil.Process().children()) - before
        with pytest.raises(quantcheck.QuantcheckError, match="matches no projection"):
            lab.restore("layers.99")
        one_mlp, every_layer = lab.restore("layers.1.mlp"), lab.restore("layers.*")
        assert lab.prompt("Why is the sea salt?").kl == pytest.approx(view.kl, rel=1e-3)
        assert len(workers) == 2
        assert set(psutil.Process().children()) - before == workers
    assert not any(worker.is_running() for worker in workers)

    assert view.answers["reference"] != view.answers["quantized"]
    assert view.errors.groupby("layer").own_error.median().idxmax() == 1
    assert every_layer.kl < 0.01 < one_mlp.kl < 0.25 * one_mlp.kl_before
    assert 0 < one_mlp.added_bytes < every_layer.added_bytes
