"""Routing agreement is on the experts that the router chooses, and not on its largest logits."""

import pytest

from zoo import tiny

pytestmark = pytest.mark.engine

BIAS = "model.layers.3.mlp.gate.e_score_correction_bias"


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_routers_bias_moves_the_agreement_though_its_logits_are_the_same(
    tiny_model, changed, engine, request
):
    def favour(experts):
        def change(copy):
            copy.tensors[BIAS].fill_(0)[experts] = 100

        return changed(tiny_model("deepseek_v3"), change)

    reference, other = favour([0, 1]), favour([1, 2])
    if engine == "vllm":
        report = request.getfixturevalue("run")(other, *tiny.ANY_LOSS, reference=reference)
    else:
        report = request.getfixturevalue("compare_here")(reference, other)
    layer = report["layers"][3]
    assert layer["routing_agreement"] == 0.5, report["stdout"]
    assert layer["unreached_experts"] == list(range(2, 8))
