"""A scheme's stored spelling and its display name."""

from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from quantcheck._checkpoint.formats.layouts import PLAIN, Layout, has_input_scale, packed_words
from quantcheck._checkpoint.schemes import FP8, Numbers, Scheme, display_scheme, parse_scheme

QUANTIZED = st.builds(
    Numbers,
    st.sampled_from(["int", "float"]),
    st.sampled_from([4, 8]) | st.integers(1, 15),
    st.sampled_from([None, 16, 32, 128]) | st.integers(1, 2**31),
)
SCHEMES = st.builds(Scheme, QUANTIZED | st.just(Numbers()), QUANTIZED | st.just(Numbers()))


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("int4/32 weights", "W4A16 (INT4, group 32)"),
        ("int8 weights", "W8A16 (INT8)"),
        ("int8 weights, int8 activations", "W8A8 (INT8)"),
        ("int4/128 weights, fp8 activations", "W4A8 (INT4, group 128; FP8 activations)"),
        ("fp8 weights", "FP8 (W8A16)"),
        ("fp8 weights, fp8 activations", "FP8 (W8A8)"),
        ("fp8 weights, fp8/128 activations", "FP8 (W8A8; FP8 activations, group 128)"),
        ("fp8/32 weights, fp8/32 activations", "MXFP8 (W8A8)"),
        ("fp4/16 weights, fp4/16 activations", "NVFP4 (W4A4)"),
        ("fp4/16 weights", "NVFP4 (W4A16)"),
        ("fp4/32 weights", "MXFP4 (W4A16)"),
        ("unquantized", "unquantized"),
        ("unknown", "unknown"),
    ],
)
def test_a_stored_scheme_is_shown_as_llm_compressor_names_it(stored, shown):
    assert display_scheme(stored) == shown
    assert str(parse_scheme(stored)) == stored


@given(SCHEMES)
def test_the_stored_spelling_round_trips(scheme):
    assert parse_scheme(str(scheme)) == scheme


@given(SCHEMES, st.booleans())
def test_a_saved_report_shows_the_name_that_the_run_did(scheme, is_static):
    scheme = replace(scheme, activations=replace(scheme.activations, static=is_static))
    assert display_scheme(str(scheme)) == scheme.display_name


@given(st.sets(SCHEMES, min_size=20))
def test_different_schemes_have_different_names(schemes):
    assert len({scheme.display_name for scheme in schemes}) == len(schemes)


@given(
    st.text().filter(lambda text: "weights" not in text)
    | SCHEMES.map(lambda scheme: scheme.display_name)
)
@example("int4/0 weights")
@example("int04 weights")
@example("fp16 weights")
@example("int4 weights, fp16 activations")
@example(f"int4/{'9' * 5000} weights")
def test_text_that_is_no_stored_scheme_is_shown_as_it_is(text):
    assert display_scheme(text) == text


@pytest.mark.parametrize(
    ("layout", "shown"),
    [
        (PLAIN, "unquantized"),
        (packed_words("awq", 4, 128, True), "W4A16 (INT4, group 128)"),
        (Layout("fp8", 8), "FP8 (W8A16)"),
        (Layout("fp8", 8, activations=FP8), "FP8 dynamic"),
        (Layout("fp8", 8, singles=("input_scale",), activations=FP8), "FP8 static"),
        (Layout("fp8", 8, block=(128, 128), activations=FP8), "FP8 (W8A8) in blocks of 128x128"),
    ],
)
def test_a_layout_names_its_fp8_variant(layout, shown):
    assert str(layout) == shown


def test_a_static_activation_scale_is_known_by_any_formats_name_for_it():
    for leaf in ("input_scale", "input_global_scale", "input_scale_2"):
        assert has_input_scale(["weight", leaf])
    assert not has_input_scale(["weight", "weight_scale", "bias"])
