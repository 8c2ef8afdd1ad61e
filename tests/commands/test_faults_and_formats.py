"""Tiny random models in the transformers engine: many faults, formats and architectures."""

import random

import pytest
import torch

from zoo import faults, store, tiny
from zoo.command import codes, defects, finding, places


def assert_no_defect(report):
    assert defects(report) == [], report["stdout"]
    assert report["first_divergent"] is None
    assert [check for check in report["checks"] if check["status"] == "skipped"] == []


@pytest.mark.parametrize("recipe", ["w4a16", "w4a16-channel", "fp8", "smoothed", "rotated"])
def test_healthy_formats_have_no_defect(compare_here, tiny_model, tiny_quantized, recipe):
    report = compare_here(tiny_model(), tiny_quantized[recipe])
    assert_no_defect(report)
    assert ("basis-changed" in codes(report)) == (recipe in ("smoothed", "rotated"))


@pytest.mark.parametrize("recipe", ["w4a16", "smoothed", "rotated"])
@pytest.mark.parametrize("path", ["self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj"])
def test_a_gain_of_1_5_is_found_in_any_basis(
    compare_here, tiny_model, tiny_quantized, changed, recipe, path
):
    module = f"model.layers.2.{path}"
    broken = changed(tiny_quantized[recipe], lambda copy: copy.multiply(module, 1.5))
    assert places(compare_here(tiny_model(), broken)) == [module]


@pytest.mark.parametrize(
    "fault",
    [
        faults.bad_rows,
        faults.dead_group,
        faults.one_nan_scale,
        faults.scaled_in_every_layer,
        faults.shifted_zero_points,
        faults.zero_points_off_by_one_everywhere,
        faults.other_packing_order,
        faults.another_layers_tensors,
        faults.uncompensated_norm,
        faults.projection_left_out_of_smoothing,
        faults.dead_embedding_rows,
    ],
)
def test_each_fault_is_one_finding_at_its_place(
    compare_here, tiny_model, tiny_quantized, changed, fault
):
    truth = []
    broken = changed(
        tiny_quantized["w4a16-asymmetric"], lambda copy: truth.extend(fault(copy, random.Random(4)))
    )
    report = compare_here(tiny_model(), broken)
    assert len([defect for defect in defects(report) if defect["caused_by"] is None]) == 1, report[
        "stdout"
    ]
    assert report["first_divergent"]["module"] in truth


def test_one_bad_group_is_found_in_a_projection_as_wide_as_a_405b_models(
    compare_here, changed, tmp_path
):
    model = tiny.build("llama", tmp_path / "model", intermediate_size=53248, num_hidden_layers=1)
    module = "model.layers.0.mlp.down_proj"
    broken = changed(model, lambda copy: copy.scales(module)[:, 1280:1408].mul_(0.5))
    report = compare_here(model, broken)
    assert places(report) == [module]
    assert "inputs 1280 to 1407" in defects(report)[0]["message"]


@pytest.fixture(scope="module")
def wide_rotated(tmp_path_factory):
    """A model and its rotated copy, so wide that one group is lost in the matrix's rounding."""
    folder = tmp_path_factory.mktemp("wide")
    shape = {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 64, "num_hidden_layers": 2}
    model = tiny.build("llama", folder / "model", initializer_range=0.02, **shape)
    return model, store.quantize(model, {"rotated": folder / "rotated"})["rotated"]


@pytest.mark.parametrize("path", ["self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj"])
@pytest.mark.long
def test_a_zeroed_group_is_found_behind_a_rotation(compare_here, wide_rotated, changed, path):
    reference, rotated = wide_rotated
    module = f"model.layers.1.{path}"
    broken = changed(rotated, lambda copy: copy.scales(module)[:, 5].zero_())
    assert places(compare_here(reference, broken)) == [module]


def smooth_up_into_down(copy):
    factors = 2 ** torch.randn(256, generator=torch.Generator().manual_seed(0))
    for layer in faults.every_layer(copy):
        copy.multiply(f"{layer}.mlp.up_proj", 1 / factors[:, None])
        copy.multiply(f"{layer}.mlp.down_proj", factors)


def test_factors_moved_from_up_to_down_are_healthy(compare_here, tiny_model, changed):
    assert_no_defect(compare_here(tiny_model(), changed(tiny_model(), smooth_up_into_down)))


def test_a_fault_in_such_a_pair_is_placed_in_its_block(compare_here, tiny_model, changed):
    def change(copy):
        smooth_up_into_down(copy)
        copy.multiply("model.layers.1.mlp.up_proj", 1.5)

    assert places(compare_here(tiny_model(), changed(tiny_model(), change))) == [
        "model.layers.1.mlp"
    ]


def test_a_change_of_basis_that_is_not_understood_is_inconclusive(
    compare_here, tiny_model, changed
):
    def move_a_factor_from_k_to_q(copy):
        for layer in faults.every_layer(copy):
            copy.multiply(f"{layer}.self_attn.q_proj", 2)
            copy.multiply(f"{layer}.self_attn.k_proj", 0.5)

    moved = changed(tiny_model(), move_a_factor_from_k_to_q)
    report = compare_here(tiny_model(), moved)
    assert (report["verdict"], report["exit_code"], defects(report)) == ("inconclusive", 2, [])
    assert (
        compare_here(tiny_model(), moved, allow=["probes", "layers", "coverage"])["exit_code"] == 0
    )


def test_a_scaled_embedding_is_blamed_and_not_taken_for_a_basis(compare_here, tiny_model, changed):
    broken = changed(tiny_model(), lambda copy: copy.multiply("model.embed_tokens", 2))
    assert places(compare_here(tiny_model(), broken)) == ["model.embed_tokens"]


def test_a_changed_setting_is_the_cause_of_the_layers_that_diverge(
    compare_here, tiny_model, changed
):
    broken = changed(tiny_model(), lambda copy: copy.config.update(hidden_act="tanh"))
    report = compare_here(tiny_model(), broken)
    assert 'hidden_act = "silu"' in finding(report, "config-drift")["fix"]
    layers = finding(report, "layer-diverges")
    assert layers["location"]["module"] == "model.layers.0.mlp"
    assert report["findings"][layers["caused_by"]]["code"] == "config-drift"


def test_a_config_in_older_spelling_is_the_same_config(compare_here, tiny_model, changed):
    def use_older_keys(copy):
        copy.config["rope_theta"] = copy.config.pop("rope_parameters")["rope_theta"]
        copy.config["torch_dtype"] = copy.config.pop("dtype")

    assert compare_here(tiny_model(), changed(tiny_model(), use_older_keys))["verdict"] == "pass"


def test_a_changed_template_fails(compare_here, tiny_model, changed):
    broken = changed(tiny_model(), lambda copy: faults.changed_template(copy, None))
    assert finding(compare_here(tiny_model(), broken), "prompt-drift")["severity"] == "fail"


def test_a_padded_vocabulary_is_healthy(compare_here, tiny_model, changed):
    def pad(copy):
        copy.config["vocab_size"] += 64
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            copy.tensors[name] = torch.nn.functional.pad(copy.tensors[name], (0, 0, 0, 64))

    report = compare_here(tiny_model(), changed(tiny_model(), pad))
    assert_no_defect(report)
    assert report["logits"]["kl_mean"] < 0.01


def test_float16_overflow_is_named_and_its_fix_verified(compare_here, tiny_model, changed):
    module = "model.layers.2.mlp.down_proj"
    model = changed(tiny_model(), lambda copy: copy.multiply(module, 1e5))
    report = compare_here(model, changed(model, lambda copy: copy.set_dtype("float16")))
    overflow = finding(report, "fp16-overflow")
    assert (report["exit_code"], report["first_divergent"]["module"]) == (1, module)
    assert overflow["evidence"]["verified"]
    assert 'Set "dtype": "bfloat16" in config.json' in overflow["fix"]


def test_little_room_in_float16_is_a_warning(compare_here, tiny_model, changed):
    def add_massive_activation(copy):
        copy.tensors["model.embed_tokens.weight"][:, 0] = 40_000

    model = changed(tiny_model(), add_massive_activation)
    report = compare_here(model, model, dtype="float16")
    assert (report["verdict"], report["exit_code"]) == ("warn", 0), report["stdout"]
    assert finding(report, "fp16-headroom")["location"]["module"] == "model.embed_tokens"
    assert compare_here(model, model, dtype="float16", strict=True)["exit_code"] == 1


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(
            architecture,
            marks=[] if architecture in ("gpt2", "phi3", "qwen3_5") else pytest.mark.long,
        )
        for architecture in tiny.FAULTY_MODULES
    ],
)
def test_architectures_are_found_by_structure(compare_here, tiny_model, changed, architecture):
    model, module = tiny_model(architecture), tiny.FAULTY_MODULES[architecture]
    healthy = compare_here(model, model)
    assert_no_defect(healthy)
    assert healthy["logits"]["kl_mean"] < 1e-6
    broken = compare_here(model, changed(model, lambda copy: copy.multiply(module, 2)))
    assert places(broken) == [module]


def test_an_expert_that_no_prompt_reaches_is_probed(compare_here, changed, tmp_path):
    model = tiny.build("qwen3_moe", tmp_path / "model", num_experts=64, num_hidden_layers=2)
    unreached = compare_here(model, model)["layers"][1]["unreached_experts"]
    expert = f"model.layers.1.mlp.experts.{unreached[0]}"
    broken = compare_here(
        model, changed(model, lambda copy: copy.multiply(f"{expert}.up_proj", 1.5))
    )
    assert (places(broken), broken["logits"]["kl_mean"]) == ([f"{expert}.up_proj"], 0)


def test_a_waiver_covers_only_the_modules_that_it_names(compare_here, tiny_model, changed):
    def two_faults(copy):
        copy.multiply("model.layers.0.mlp.up_proj", 1.2)
        copy.multiply("model.layers.3.self_attn.o_proj", 1.2)

    broken = changed(tiny_model(), two_faults)
    partly = compare_here(tiny_model(), broken, allow="layer-diverges:*.mlp.*")
    assert [defect["allowed"] for defect in defects(partly)] == [True, False]
    assert partly["exit_code"] == 1
    assert compare_here(tiny_model(), broken, allow="layer-diverges")["exit_code"] == 0


def test_a_failed_budget_prints_the_value_that_would_pass(compare_here, tiny_model, tiny_quantized):
    failed = compare_here(tiny_model(), tiny_quantized["w4a16"], max_kl=1e-4)
    assert (failed["verdict"], failed["first_divergent"]) == ("fail", None)
    passing = finding(failed, "kl-over-budget")["evidence"]["would_pass"]
    assert "kl-over-budget" not in codes(
        compare_here(tiny_model(), tiny_quantized["w4a16"], max_kl=passing)
    )


def test_thorough_ranks_first_the_layer_whose_error_costs_most(
    compare_here, tiny_model, tiny_quantized, changed
):
    from safetensors.torch import load_file

    bf16_tensors = load_file(tiny_model() / "model.safetensors")

    def only_layers_1_and_2_are_quantized(copy):
        for layer in ("model.layers.0.", "model.layers.3."):
            copy.tensors = {k: v for k, v in copy.tensors.items() if not k.startswith(layer)}
            copy.tensors |= {k: v for k, v in bf16_tensors.items() if k.startswith(layer)}
            copy.config["quantization_config"]["ignore"].append(f"re:{layer}.*")

    mixed = changed(tiny_quantized["w4a16"], only_layers_1_and_2_are_quantized)
    report = compare_here(tiny_model(), mixed, preset="thorough")
    assert_no_defect(report)
    effects = [layer["kl_effect"] for layer in report["layers"]]
    assert min(effects[1:3]) > 5 * max(abs(effects[0]), abs(effects[3]))
    assert report["loss_sources"]["evidence"]["layers"] == [effects.index(max(effects))]


@pytest.mark.parametrize("sabotage", ["hidden", "step_tokens"])
def test_hooks_that_misread_the_engine_give_no_verdict(
    compare_here, tiny_model, monkeypatch, sabotage
):
    from quantcheck._engines.transformers.adapter import TransformersAdapter

    real = getattr(TransformersAdapter, sabotage)

    def hidden(self, output):
        return real(self, output) * 1.5

    def step_tokens(self, kwargs):
        found = real(self, kwargs)
        found.positions[1] = 0
        return found

    monkeypatch.setattr(TransformersAdapter, sabotage, locals()[sabotage])
    report = compare_here(tiny_model(), tiny_model(), no_cache=True)
    assert (report["verdict"], report["logits"]) == ("inconclusive", None)
    assert report["checks"][0]["name"] == "self-check"
    assert report["checks"][0]["status"] == "skipped"


def pad_mlp(copy):
    """Pad each MLP with 64 zero channels, spread among the others."""
    used = torch.arange(320) % 5 > 0
    copy.config["intermediate_size"] = 320
    for name, weight in copy.tensors.items():
        if ".mlp." in name:
            wide, is_down = weight.new_zeros(320, 128), "down_proj" in name
            wide[used] = weight.T if is_down else weight
            copy.tensors[name] = wide.T if is_down else wide


def test_idle_padding_is_healthy_and_hides_no_fault(compare_here, tiny_model, changed):
    wide, module = changed(tiny_model(), pad_mlp), "model.layers.2.mlp.down_proj"
    assert compare_here(tiny_model(), wide)["verdict"] == "pass"
    assert places(
        compare_here(tiny_model(), changed(wide, lambda copy: copy.multiply(module, 1.5)))
    ) == [module]


def test_a_module_that_cannot_be_paired_costs_no_other_its_probe(compare_here, tiny_model, changed):
    def corrupt(copy):
        pad_mlp(copy)
        copy.tensors["model.layers.1.mlp.up_proj.weight"][0] = 0.01
        copy.multiply("model.layers.1.self_attn.k_proj", 1.5)

    report = compare_here(tiny_model(), changed(tiny_model(), corrupt))
    assert places(report) == ["model.layers.1.self_attn.k_proj"], report["stdout"]
    left = {name for gap in report["coverage"]["uncovered"] for name in gap["modules"]}
    assert left == {f"model.layers.1.mlp.{kind}_proj" for kind in ("gate", "up", "down")}


def test_a_reference_runs_in_the_dtype_that_it_was_published_in(compare_here, tiny_model, changed):
    def in_float16(copy):
        copy.set_dtype("float16")
        copy.tensors = {name: tensor.half() for name, tensor in copy.tensors.items()}

    narrow, model = compare_here(tiny_model(), tiny_model()), changed(tiny_model(), in_float16)
    report = compare_here(model, model)
    assert (report["verdict"], report["run"]["reference"]["dtype"]) == ("pass", "float16")
    # Three more bits are a 64th of the squared error.
    assert 0 < 16 * report["logits"]["kl_floor"] < narrow["logits"]["kl_floor"]
