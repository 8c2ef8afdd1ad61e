"""Static scales are judged on the reference's activations, whether or not the kernel uses them."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantcheck
from quantcheck._checks.scales.metrics import scale_errors, token_sums
from quantcheck._checks.scales.records import ScalesRecord, StaticScale
from tests.engines.test_fp8_emulation import in_static_fp8
from tests.judge.saved import judged
from zoo import faults, short, warm
from zoo.command import defects, finding
from zoo.frozen import thawed

SITE = "9.mlp.down_proj"
ATTENTION = "model.layers.2.self_attn"


def errors_of(values, limit, *, is_integer=False, scaled="inputs", ranks=1):
    scale = StaticScale(site=SITE, scaled=scaled, low=-limit, high=limit, is_integer=is_integer)
    return scale_errors(scale, [token_sums(part, scale) for part in values.chunk(ranks, 1)])


def activations(seed=0):
    return torch.randn(64, 256, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 2**16), st.floats(0.05, 20), st.booleans())
def test_clipping_is_the_plain_error_however_the_ranks_split_it(seed, limit, is_integer):
    values = activations(seed)
    plain = ((values - values.clamp(-limit, limit)).norm(dim=1) / values.norm(dim=1)).mean()
    for ranks in (1, 4):
        errors = errors_of(values, limit, is_integer=is_integer, ranks=ranks)
        assert errors.clipping == pytest.approx(float(plain), abs=1e-5)
        assert errors.peak == float(values.abs().max())


@pytest.mark.parametrize(
    ("limit", "is_integer", "massive", "expected"),
    [
        (2.5, False, 1, []),
        (500, False, 1, []),
        (1.7, False, 1, [("warn", "clipped")]),
        (0.1, False, 1, [("fail", "clipped")]),
        (5, False, 1000, [("warn", "clipped")]),
        (500, True, 1, [("fail", "coarse")]),
        (500, True, 400, []),
    ],
    ids=[
        "some clipping is healthy",
        "FP8 has room to spare",
        "more clipping",
        "far too small",
        "only a massive activation is clipped",
        "INT8 has none",
        "a massive activation needs that range",
    ],
)
def test_an_input_scale_is_judged_by_its_error(limit, is_integer, massive, expected):
    values, evidence = activations(), thawed("FP8, ModelOpt")
    values[0, 0] = massive
    evidence.measured.of(ScalesRecord).measured = [errors_of(values, limit, is_integer=is_integer)]
    found = [one for one in judged(evidence)["findings"] if one["code"] == "activation-scales"]
    assert [(one["severity"], one["evidence"]["fault"]) for one in found] == expected
    assert all(one["location"]["module"] == f"model.layers.{SITE}" for one in found)


def test_with_no_activations_the_scales_are_said_to_be_unjudged(tiny_model, changed):
    report = quantcheck.lint(changed(tiny_model(), in_static_fp8), progress=False)
    (note,) = report.findings
    assert (report.verdict, note.code) == ("pass", "not-checked")
    assert "28 static activation or KV-cache scales were not judged" in note.message


def test_cache_scales_that_nothing_uses_are_judged_in_quants_basis(
    compare_here, tiny_model, changed
):
    def with_scales(copy):
        for layer in faults.every_layer(copy):
            for leaf in ("k_scale", "v_scale"):
                copy.tensors[f"{layer}.self_attn.{leaf}"] = torch.tensor(2 / 448)
        # The scale would suit the reference's values, and not these.
        copy.multiply(f"{ATTENTION}.v_proj", 64)
        copy.multiply(f"{ATTENTION}.o_proj", 1 / 64)

    report = compare_here(tiny_model(), changed(tiny_model(), with_scales))
    found = finding(report, "cache-scales")
    assert (found["severity"], found["location"]["module"]) == ("warn", ATTENTION)
    assert "Its v_scale is set for values of up to 2," in found["message"]
    assert "more scales" not in found["message"]


def as_quark_exports_it(copy):
    """Store static FP8 in Quark's format, with its KV-cache scales as those of two outputs."""
    in_static_fp8(copy)
    numbers = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
    scheme = {"weight": numbers, "input_tensors": numbers, "output_tensors": None, "bias": None}
    cached = ["*k_proj", "*v_proj"]
    copy.config["quantization_config"] = {
        "quant_method": "quark",
        "global_quant_config": scheme,
        "layer_quant_config": dict.fromkeys(cached, scheme | {"output_tensors": numbers}),
        "layer_type_quant_config": {},
        "exclude": ["lm_head"],
        "export": {"kv_cache_group": cached, "pack_method": "reorder"},
    }
    for layer in faults.every_layer(copy):
        for role in "kv":
            copy.tensors[f"{layer}.self_attn.{role}_proj.output_scale"] = torch.tensor(2 / 448)


@pytest.mark.engine
def test_quarks_cache_scales_fail_in_vllm_and_are_repaired(tiny_model, changed, tmp_path):
    def too_small(copy):
        as_quark_exports_it(copy)
        copy.tensors[f"{ATTENTION}.k_proj.output_scale"] /= 64

    broken, keywords = changed(tiny_model(), too_small), short.KEYWORDS | {"max_kl": 1e6}
    with warm.forking() if warm.can_fork() else nullcontext():
        report = quantcheck.repair(tiny_model(), broken, out=tmp_path / "out", **keywords).to_dict()
    (change,) = (one for one in report["repair"]["changes"] if "KV cache" in str(one))
    assert (change["finding"], report["verdict"], defects(report)) == ("cache-scales", "pass", [])
