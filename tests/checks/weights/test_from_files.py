"""Every weight is held to the reference's: healthy recipes pass, and faults are named."""

from collections import Counter
from functools import cache, partial

import numpy as np
import pytest
import torch

from quantcheck._checkpoint.packing import pack_int32, unpack_int32
from quantcheck._checks.weights.faults import PRUNED
from quantcheck._checks.weights.findings import weight_problems
from quantcheck._checks.weights.matrices import Weights
from tests.checks.weights import models
from tests.checks.weights.models import EMBEDDING, FP8, INT4, INT8, clipped, gptq, nearest
from zoo.weights.judging import FILES, RECORDING, SOURCES, check

LAYER = "model.layers.1"
UP, DOWN, NORM = f"{LAYER}.mlp.up_proj", f"{LAYER}.mlp.down_proj", f"{LAYER}.input_layernorm"
RECIPES = {
    "int8": (dict, INT8, nearest),
    "int4": (dict, INT4, nearest),
    "fp8": (dict, FP8, nearest),
    "gptq-int4": (dict, INT4, gptq),
    "awq": (models.smoothed, INT4, clipped),
    "barely-smoothed": (partial(models.smoothed, spread=0.03), INT8, nearest),
    "smoothed-gptq": (models.smoothed, INT8, gptq),
    "rotated": (models.rotated, INT4, nearest),
    "rotated-within-heads": (models.rotated_within_heads, INT4, nearest),
}
weights = cache(models.llama)


@cache
def _made(recipe):
    rebase, layout, method = RECIPES[recipe]
    original = weights()
    torch.manual_seed(1)
    return models.stored(rebase(original), layout, method)


def made(recipe):
    return {name: tensor.clone() for name, tensor in _made(recipe).items()}


@pytest.fixture
def judged(tmp_path):
    def judge(tensors, layout, reference=None, reference_layout=None, source=FILES):
        reference = reference or models.stored(weights())
        reference = models.save(reference, tmp_path / "ref", reference_layout)
        return check(reference, models.save(tensors, tmp_path / "quant", layout), source).verdicts

    return judge


@pytest.fixture
def problems(judged):
    def find(recipe, change, source=FILES):
        change(tensors := made(recipe))
        return weight_problems(judged(tensors, RECIPES[recipe][1], source=source))

    return find


def multiply(tensors, name, factor, where=...):
    tensors[name][where] = (tensors[name][where].float() * factor).to(tensors[name].dtype)


def set_codes(tensors, module, where, value):
    if f"{module}.weight" in tensors:
        tensors[f"{module}.weight"][where] = value
        return
    codes = unpack_int32(tensors[f"{module}.weight_packed"], 4, dim=1)
    codes[where] = value + 8
    tensors[f"{module}.weight_packed"] = pack_int32(codes, 4, dim=1)


def place(problem):
    """The module, the kind of fault, and its runs of rows and of columns. None is all of them."""
    spans = (problem.evidence.get(side) for side in ("rows", "columns"))
    runs = (span and [tuple(run) for run in span["runs"]] for span in spans)
    return problem.modules[0], problem.evidence["fault"], *runs


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_recipe_has_every_matrix_judged_and_no_fault(judged, recipe):
    verdicts = judged(made(recipe), RECIPES[recipe][1])
    assert (weight_problems(verdicts), verdicts.not_judged) == ([], {})
    assert len(verdicts.judged) == len(models.PROJECTIONS) + 2


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_healthy_recipe_has_no_fault_against_a_recording(judged, recipe):
    verdicts = judged(made(recipe), RECIPES[recipe][1], source=RECORDING)
    left = {name.rpartition(".")[2] for names in verdicts.not_judged.values() for name in names}
    assert weight_problems(verdicts) == []
    assert left == ({"v_proj", "o_proj"} if recipe == "rotated-within-heads" else set())


@pytest.mark.parametrize("recipe", ["int8", "int4", "smoothed-gptq", "rotated"])
@pytest.mark.parametrize(
    ("factor", "where", "expected"),
    [(1.2, ..., ("gain", None, None)), (0, 70, ("zeroed", [(70, 71)], None))],
)
def test_a_recording_shows_a_gain_and_a_row(problems, recipe, factor, where, expected):
    def change(tensors):
        multiply(tensors, f"{DOWN}.weight_scale", factor, where)

    (found,) = problems(recipe, change, RECORDING)
    assert place(found) == (DOWN, *expected)


@pytest.mark.parametrize(
    ("recipe", "gain"),
    [("int8", 1.02), ("int8", 0.98), ("int4", 1.05), ("int4", 0.95), ("gptq-int4", 1.2)],
)
def test_a_small_gain_is_named_with_its_size(problems, recipe, gain):
    (found,) = problems(recipe, lambda tensors: multiply(tensors, f"{UP}.weight_scale", gain))
    assert place(found) == (UP, "gain", None, None)
    assert found.evidence["gain"] == pytest.approx(gain, abs=0.015)


@pytest.mark.parametrize("recipe", ["int8", "int4", "fp8", "gptq-int4", "rotated"])
@pytest.mark.parametrize(("factor", "kind"), [(0, "zeroed"), (2, "gain")])
def test_one_row_is_named(problems, recipe, factor, kind):
    (found,) = problems(recipe, lambda tensors: multiply(tensors, f"{UP}.weight_scale", factor, 70))
    assert place(found) == (UP, kind, [(70, 71)], None)
    assert "row 70 are" in found.message


@pytest.mark.parametrize("recipe", ["int4", "gptq-int4", "awq"])
@pytest.mark.parametrize(("factor", "kind"), [(0, "zeroed"), (4, "gain")])
def test_one_scale_is_named_by_its_row_and_group(problems, recipe, factor, kind):
    (found,) = problems(
        recipe, lambda tensors: multiply(tensors, f"{DOWN}.weight_scale", factor, (9, 5))
    )
    assert place(found) == (DOWN, kind, [(9, 10)], [(160, 192)])
    assert "row 9, group 5 (columns 160 to 191)" in found.message


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("recipe", ["int8", "int4", "gptq-int4"])
def test_zeroed_columns_fail_where_their_input_is_live(problems, recipe, source):
    (found,) = problems(recipe, lambda tensors: set_codes(tensors, UP, np.s_[:, 64:68], 0), source)
    assert (found.severity, place(found)) == ("fail", (UP, "zeroed", None, [(64, 68)]))


@pytest.mark.parametrize(("gain", "severity"), [(0, "warn"), (1, "fail")])
def test_a_column_that_gptq_zeroed_only_warns_if_its_input_is_idle(judged, gain, severity):
    original, norm = dict(weights()), f"{LAYER}.post_attention_layernorm"
    original[norm] = original[norm].index_fill(0, torch.tensor(7), gain)
    tensors = made("gptq-int4") | models.stored({norm: original[norm]})
    for module in (UP, f"{LAYER}.mlp.gate_proj"):
        tensors |= models.stored({module: original[module]}, INT4, partial(gptq, dead=[7]))
    found = weight_problems(judged(tensors, INT4, models.stored(original)))
    assert {problem.severity for problem in found} == {severity}
    assert (found[0].code == "zeroed-weights") == (severity == "warn")


@pytest.mark.parametrize("source", SOURCES)
def test_embedding_rows_that_were_reset_are_named(problems, source):
    def reset(tensors):
        tensors[f"{EMBEDDING}.weight"][[3, 400]] = tensors[f"{EMBEDDING}.weight"].mean(0)

    (found,) = problems("int8", reset, source)
    assert place(found) == (EMBEDDING, "differs", [(3, 4), (400, 401)], None)
    assert "tokens 3, 400" in found.message


def through_five_bits(weight, layout):
    steps = models.in_steps(weight, 5, 32)
    return nearest((weight / steps).round().clamp(-16, 15) * steps, layout)


def test_int8_that_was_made_from_five_bits_is_one_finding(judged):
    (found,) = weight_problems(judged(models.stored(weights(), INT8, through_five_bits), INT8))
    assert (found.code, set(found.modules)) == ("not-from-reference", set(models.PROJECTIONS))
    assert found.evidence["coarseness"] > 5
    assert "--allow not-from-reference" in found.fix


def test_a_recording_calls_it_coarse_since_it_cannot_exclude_calibration(judged):
    tensors = models.stored(weights(), INT8, through_five_bits)
    (found,) = weight_problems(judged(tensors, INT8, source=RECORDING))
    assert (found.code, found.evidence["fault"]) == ("weights-differ", "coarse")
    assert "not made from" not in found.message


def test_a_small_fine_tune_of_every_projection_warns(judged):
    torch.manual_seed(0)

    def tuned(weight, layout):
        return nearest(
            weight + 0.01 * weight.std(1, keepdim=True) * torch.randn_like(weight), layout
        )

    (found,) = weight_problems(judged(models.stored(weights(), INT8, tuned), INT8))
    assert found.code == "not-from-reference"


def test_a_scale_that_is_far_too_coarse_is_named_though_it_was_rounded_well(problems):
    def coarsen(tensors):
        tensors[f"{UP}.weight"] = (tensors[f"{UP}.weight"] / 16).round().char()
        multiply(tensors, f"{UP}.weight_scale", 16)

    (found,) = problems("int8", coarsen)
    assert (found.modules, found.severity) == ((UP,), "fail")
    assert "coarser than its scheme" in found.message


def test_an_fp8_scale_that_makes_the_weights_underflow_is_named(problems):
    def coarsen(tensors):
        multiply(tensors, f"{UP}.weight", 2.0**-15)
        multiply(tensors, f"{UP}.weight_scale", 2.0**15)

    (found,) = problems("fp8", coarsen)
    assert (found.modules, found.severity) == ((UP,), "fail")


def test_a_packing_order_that_is_wrong_everywhere_is_no_change_of_basis(problems):
    def reorder(tensors):
        for module in models.PROJECTIONS:
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"].roll(1, 1)

    (found,) = problems("int8", reorder)
    assert {name for name in models.PROJECTIONS if "q_proj" in name} <= set(found.modules)


def test_a_fault_is_found_behind_a_rotation_within_heads(problems):
    module = f"{LAYER}.self_attn.o_proj"
    (found,) = problems(
        "rotated-within-heads", lambda tensors: multiply(tensors, f"{module}.weight_scale", 2, 70)
    )
    assert place(found) == (module, "gain", [(70, 71)], None)


def test_each_tensor_is_fetched_once_but_for_the_embedding(judged, monkeypatch):
    fetched, fetch = Counter(), Weights.tensor

    def counted(own, name, index=None):
        fetched[id(own), name] += len(own.checkpoint.tensors[name].shape) > 1
        return fetch(own, name, index)

    monkeypatch.setattr(Weights, "tensor", counted)
    assert len(judged(made("awq"), INT4).judged) == len(models.PROJECTIONS) + 2
    assert {name for (_, name), count in fetched.items() if count > 1} == {f"{EMBEDDING}.weight"}


def test_another_fine_tune_is_not_from_the_reference(judged):
    tuned = dict(weights())
    changed = [name for name in tuned if name.endswith(("q_proj", "v_proj", "down_proj"))]
    torch.manual_seed(0)
    for name in changed:
        update = torch.randn(len(tuned[name]), 8) @ torch.randn(8, tuned[name].shape[1])
        tuned[name] = tuned[name] + 0.03 * tuned[name].norm() / update.norm() * update
    (found,) = weight_problems(judged(models.stored(tuned, INT8), INT8))
    assert (found.code, set(found.modules)) == ("not-from-reference", set(changed))


@pytest.mark.parametrize("source", SOURCES)
def test_a_doubled_group_is_named_in_a_rotated_model(problems, source):
    modules = [f"model.layers.{layer}.mlp.up_proj" for layer in range(4)]

    def double(tensors):
        for module in modules:
            multiply(tensors, f"{module}.weight_scale", 2, (..., 1))

    (found,) = problems("rotated", double, source)
    assert (found.modules, place(found)[1:]) == (tuple(modules), ("gain", None, [(32, 64)]))
    assert "group 1 " in found.message


def test_garbled_scales_do_not_hide_in_their_own_step(problems):
    def garble(tensors):
        torch.manual_seed(0)
        tensors[f"{DOWN}.weight_scale"][70] = torch.empty(8).uniform_(-12, 9).exp().bfloat16()

    (found,) = problems("int4", garble)
    assert place(found) == (DOWN, "differs", [(70, 71)], None)


@pytest.mark.parametrize("source", SOURCES)
def test_one_group_is_named_among_8192_inputs(judged, source):
    torch.manual_seed(0)
    wide = {DOWN: (0.02 * torch.randn(128, 8192)).bfloat16().float()}
    tensors = models.stored(wide, INT4)
    multiply(tensors, f"{DOWN}.weight_scale", 0, (..., 100))
    (found,) = weight_problems(judged(tensors, INT4, models.stored(wide), source=source))
    assert (found.severity, place(found)) == ("fail", (DOWN, "zeroed", None, [(3200, 3232)]))


@pytest.mark.parametrize("gain", [1, 1.05])
def test_a_small_gain_is_named_where_heavy_tails_make_rounding_coarse(judged, gain):
    torch.manual_seed(0)
    heavy = {DOWN: (0.02 * torch.distributions.StudentT(4).sample((128, 2048))).bfloat16().float()}
    layout = models.Layout("int32", 4, 128, codes="weight_packed")
    tensors = models.stored(heavy, layout)
    multiply(tensors, f"{DOWN}.weight_scale", gain)
    found = weight_problems(judged(tensors, layout, models.stored(heavy)))
    assert list(map(place, found)) == [(DOWN, "gain", None, None)] * (gain != 1)


def test_a_norm_that_no_reader_follows_is_named(problems):
    (found,) = problems("int4", lambda tensors: multiply(tensors, f"{NORM}.weight", 1.1))
    assert (found.modules, found.evidence["fault"]) == ((NORM,), "changed")


def test_a_fault_in_a_smoothed_pair_names_both(problems):
    (found,) = problems("awq", lambda tensors: multiply(tensors, f"{UP}.weight_scale", 3, 70))
    assert place(found) == (DOWN, "gain", None, [(70, 71)])
    assert "Smoothing ties it to up_proj" in found.message


def test_a_reader_that_smoothing_left_out_is_named(problems):
    module = f"{LAYER}.self_attn.k_proj"

    def forget(tensors):
        tensors |= models.stored({module: weights()[module]}, INT4)

    (found,) = problems("awq", forget)
    assert found.modules == (module,)
    assert "input_layernorm" in found.message


@pytest.mark.parametrize("source", SOURCES)
def test_a_channel_that_the_reference_silences_has_no_factor(judged, source):
    original = dict(weights())
    original[NORM] = original[NORM].index_fill(0, torch.tensor(7), 0)
    tensors = models.stored(models.smoothed(original), INT8)
    verdicts = judged(tensors, INT8, models.stored(original), source=source)
    assert (weight_problems(verdicts), verdicts.not_judged) == ([], {})


def test_a_channel_that_is_lost_from_a_smoothed_norm_is_named(problems):
    (found,) = problems("awq", lambda tensors: multiply(tensors, f"{NORM}.weight", 0, 7))
    assert (found.code, found.modules) == ("tensor-drift", (NORM,))


def test_a_basis_that_the_files_do_not_show_is_not_judged(judged):
    mixed, order = dict(weights()), torch.randperm(models.INNER)
    for name in (name for name in mixed if ".mlp." in name):
        mixed[name] = mixed[name][:, order] if "down" in name else mixed[name][order]
    verdicts = judged(models.stored(mixed, INT4), INT4)
    (names,) = verdicts.not_judged.values()
    assert (weight_problems(verdicts), len(names)) == ([], 3 * models.LAYERS)


def test_one_scrambled_matrix_is_a_fault(problems):
    def scramble(tensors):
        tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].roll(1, 1)

    (found,) = problems("int8", scramble)
    assert place(found) == (UP, "differs", None, None)


def test_smoothing_into_a_format_that_is_not_understood_is_not_judged(judged):
    tensors = made("awq")
    tensors |= {f"{name}.codebook": torch.ones(16) for name in models.PROJECTIONS}
    verdicts = judged(tensors, INT4)
    assert (weight_problems(verdicts), len(verdicts.judged)) == ([], 2)


def test_a_pruned_model_is_not_judged(judged):
    def two_of_four(weight, layout):
        fours = weight.unflatten(1, (-1, 4))
        return nearest(fours.scatter(2, fours.abs().argsort(2)[..., :2], 0).flatten(1), layout)

    verdicts = judged(models.stored(weights(), INT8, two_of_four), INT8)
    assert (weight_problems(verdicts), list(verdicts.not_judged)) == ([], [PRUNED])


@pytest.mark.parametrize("source", SOURCES)
def test_a_quantized_reference_is_dequantized_and_its_rounding_allowed_for(judged, source):
    tensors = made("int8")
    multiply(tensors, f"{UP}.weight_scale", 2, 70)
    (found,) = weight_problems(judged(tensors, INT8, made("fp8"), FP8, source))
    assert place(found) == (UP, "gain", [(70, 71)], None)


@pytest.mark.parametrize("source", SOURCES)
def test_weights_from_before_the_references_rounding_are_no_fault(judged, source):
    verdicts = judged(models.stored(weights()), None, made("int4"), INT4, source)
    assert (weight_problems(verdicts), verdicts.not_judged) == ([], {})


def test_groups_in_activation_order_are_read_through_their_index(judged):
    def reordered(weight, layout):
        order = torch.randperm(weight.shape[1])
        leaves, back = nearest(weight[:, order], layout), order.argsort()
        codes = unpack_int32(leaves["weight_packed"], 4, dim=1)[:, back]
        return leaves | {"weight_packed": pack_int32(codes, 4, 1), "weight_g_idx": back.int() // 32}

    verdicts = judged(models.stored(weights(), INT4, reordered), INT4)
    assert (weight_problems(verdicts), verdicts.not_judged) == ([], {})
    assert all(matrix.is_nearest for matrix in verdicts.judged)
