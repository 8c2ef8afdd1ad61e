"""Families whose class in vLLM needs a GPU, as they are published and in the formats they ship."""

import pytest
import torch

from zoo.command import codes, places
from zoo.families.checkpoints import build_shipped

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("family", "scale"),
    [
        ("deepseek_v4", "layers.3.ffn.experts.2.w2.scale"),
        ("kimi_k2", "model.layers.3.self_attn.q_b_proj.weight_scale_inv"),
        ("kimi_k25", "language_model.model.layers.3.mlp.experts.2.up_proj.weight_scale"),
        ("kimi_linear", "model.layers.3.block_sparse_moe.experts.2.w3.weight_scale"),
        ("minimax_m3_vl", "language_model.model.layers.3.self_attn.o_proj.weight_scale_inv"),
        ("glm_moe_dsa", "model.layers.3.mlp.experts.2.down_proj.weight_scale_inv"),
        ("glm5_next", "model.language_model.layers.3.mlp.shared_experts.up_proj.weight_scale_inv"),
    ],
)
def test_it_passes_alone_and_a_doubled_or_missing_scale_is_named(
    lint, changed, tmp_path, family, scale
):
    reference, healthy = build_shipped(family, tmp_path / family, 4)
    alone, module = lint(healthy), scale.rpartition(".")[0]
    assert (alone["verdict"], codes(alone)) == ("pass", []), alone["stdout"]

    def double(copy):
        stored = copy.tensors[scale]
        # A byte holds an exponent.
        stored.view(torch.uint8).add_(1) if stored.element_size() == 1 else stored.mul_(2)

    assert places(lint(changed(healthy, double), reference=reference)) == [module]
    assert places(lint(changed(healthy, lambda copy: copy.tensors.pop(scale)))) == [module]


def test_a_quantized_reference_stands_in_for_an_unknown_architecture(lint, changed, tmp_path):
    _, shipped_copy = build_shipped("kimi_linear", tmp_path / "kimi", 4)
    published = changed(
        shipped_copy,
        lambda copy: copy.config.update(
            model_type="kimi_k3", architectures=["KimiK3ForConditionalGeneration"]
        ),
    )
    assert lint(published)["verdict"] == "inconclusive"
    assert lint(published, reference=published)["verdict"] == "pass"
    lost = changed(published, lambda copy: copy.tensors.pop("model.norm.weight"))
    assert "missing-tensor" in codes(lint(lost, reference=published))


def test_deepseek_v4s_expert_dtype_decides_their_format(lint, changed, tmp_path):
    _, healthy = build_shipped("deepseek_v4", tmp_path / "v4", 4)
    for stated, code in (("fp8", "wrong-tensor"), ("int4", "config-rejected")):
        wrong = changed(
            healthy, lambda copy, stated=stated: copy.config.update(expert_dtype=stated)
        )
        assert code in codes(lint(wrong))
