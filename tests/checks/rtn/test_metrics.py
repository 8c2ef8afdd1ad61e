"""RTN in each format, against llm-compressor's own, and the perturbation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from quantcheck._checkpoint.schemes import FP4, FP8, Numbers
from quantcheck._checks.rtn import formats, metrics
from zoo.quantize import DEQUANTIZED

MODULE = "model.layers.1.mlp.up_proj"


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("recipe", "numbers"),
    [
        ("w4a16", Numbers("int", 4, 32)),
        ("w4a16-asymmetric", Numbers("int", 4, 32, symmetric=False)),
        ("w4a16-channel", Numbers("int", 4)),
        ("fp8", FP8),
        ("nvfp4", FP4),
    ],
)
def test_rounding_errs_as_llm_compressors_does(tiny_model, tiny_quantized, recipe, numbers):
    weight = load_file(tiny_model() / "model.safetensors")[f"{MODULE}.weight"].float()
    theirs = load_file(tiny_quantized[recipe] / DEQUANTIZED)[MODULE].float()
    ours = metrics.fake_quantize(weight, numbers)
    assert float((ours - weight).norm() / (theirs - weight).norm()) == pytest.approx(1, abs=0.03)


@given(st.integers(0, 999), st.sampled_from([torch.bfloat16, torch.float16, torch.float8_e4m3fn]))
def test_the_perturbation_keeps_signs_and_gain_in_any_layout(seed, dtype):
    weight = (100 * noise(seed, 64, 64)).clamp(-448, 448).to(dtype)
    changed, before = metrics.perturb_(weight.clone()).float(), weight.float()
    assert (changed * before >= 0).all()
    assert 0.08 < (changed - before).norm() / before.norm() < 0.13
    assert (changed * before).sum() / before.square().sum() == pytest.approx(1, abs=0.03)
    assert torch.equal(metrics.perturb_(weight.T.contiguous()).float(), changed.T)


@given(st.integers(0, 999), st.sampled_from([5, 6, 8]), st.sampled_from([16, 32, 128, 256]))
def test_a_format_that_was_not_measured_is_scaled_from_the_nearest(seed, bits, group):
    weight, inputs, numbers = (
        noise(seed, 48, 512),
        noise(seed + 1, 32, 512),
        Numbers("int", bits, group),
    )
    errors = metrics.rounding_errors(weight, inputs).weights
    change = inputs @ (metrics.fake_quantize(weight, numbers) - weight).T
    actual = float(change.square().sum() / (inputs @ weight.T).square().sum())
    assert formats.error_in(numbers, errors, formats.WEIGHT_FORMATS) == pytest.approx(
        actual, rel=0.3
    )


def test_an_outlier_channel_costs_int8_inputs_and_not_fp8():
    weight, inputs = noise(0, 48, 256), noise(1, 32, 256)
    plain = metrics.rounding_errors(weight, inputs).activations
    inputs[:, 0], weight[:, 0] = 100, 0
    spiked = metrics.rounding_errors(weight, inputs).activations
    assert spiked["int8"] > 100 * plain["int8"]
    assert spiked["fp8"] == pytest.approx(plain["fp8"], rel=0.3)


def test_zeros_round_to_zeros():
    for numbers in formats.WEIGHT_FORMATS:
        assert not metrics.fake_quantize(torch.zeros(2, 40), numbers).any()
