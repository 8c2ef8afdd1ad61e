"""Layers that are not built as Llama's are, in tiny random models."""

import pytest

from zoo import tiny
from zoo.command import defects, places, skipped

pytestmark = pytest.mark.engine


@pytest.fixture
def build(tmp_path):
    return lambda family: tiny.build(
        family, tmp_path / family, tiny.byte_tokenizer(), vocab_size=512
    )


def spoiling(*names):
    return lambda copy: copy.tensors.update({name: copy.tensors[name] * 1.5 for name in names})


@pytest.mark.long
def test_a_stale_residual_is_not_added_to_the_residual_stream(run, build, changed):
    model, module = build("exaone4"), "model.layers.2.mlp.up_proj"
    report = run(changed(model, spoiling(f"{module}.weight")), *tiny.ANY_LOSS, reference=model)
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]


@pytest.mark.long
def test_a_recording_serves_an_engine_that_names_its_blocks_otherwise(recorded, build, changed):
    model = build("gpt_oss")
    sinks, module = "model.layers.0.self_attn", "model.layers.2.self_attn.o_proj"
    broken = changed(model, spoiling(f"{sinks}.sinks", f"{module}.bias"))
    report = recorded(model, "--engine", "transformers")(broken, *tiny.ANY_LOSS)
    assert (places(report), skipped(report)) == ([sinks, module], []), report["stdout"]
    assert defects(report)[0]["message"].startswith("Its sinks differs from the reference's by 50%")


@pytest.mark.parametrize(
    ("family", "tensor", "module"),
    [
        ("gemma4_text", "experts.down_proj", "experts.down_proj"),
        ("minimax_m2", "block_sparse_moe.gate.weight", "block_sparse_moe.gate"),
        ("deepseek_v3", "mlp.gate.e_score_correction_bias", "mlp.gate"),
    ],
)
def test_routers_and_experts_are_found_wherever_they_are(
    compare_here, build, changed, family, tensor, module
):
    model = build(family)
    report = compare_here(model, changed(model, spoiling(f"model.layers.3.{tensor}")))
    assert (places(report), skipped(report)) == ([f"model.layers.3.{module}"], []), report["stdout"]


def test_experts_with_biases_and_another_activation_are_read_from_the_files(
    compare_here, build, changed
):
    model, name = build("gpt_oss"), "model.layers.3.mlp.experts.down_proj"
    report = compare_here(model, changed(model, lambda copy: copy.tensors[name][2, :, 7].mul_(2)))
    (found,) = defects(report)
    assert (found["location"]["module"], found["evidence"]["blame"]) == (name, "weights")


def test_hyper_connections_are_replayed_whole(compare_here, changed, tmp_path):
    sizes = {"vocab_size": 512, "num_hidden_layers": 4}
    model = tiny.build("glm5_next", tmp_path / "model", tiny.byte_tokenizer(), **sizes)
    module = "model.language_model.layers.1.mlp.down_proj"
    report = compare_here(model, changed(model, spoiling(f"{module}.weight")))
    assert (places(report), skipped(report)) == ([module], []), report["stdout"]
    assert [layer["own_error"] > 0.01 for layer in report["layers"]] == [False, True, False, False]
