"""Properties of a matrix's errors in steps, of its sketch, and of a change of basis."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantcheck._checkpoint.formats.layouts import Layout, packed_words
from quantcheck._checkpoint.grids import Grid, grid_of
from quantcheck._checkpoint.quantizing import quantized
from quantcheck._checkpoint.stored import dequantized
from quantcheck._checks.weights.exact import ExactPair
from quantcheck._checks.weights.frames import Axis, Frame
from quantcheck._checks.weights.sketched import SketchedPair
from quantcheck._checks.weights.sketches import SUMS, sketch

SHAPE = (128, 256)
layouts = st.sampled_from(
    [
        Layout("int8", 8),
        Layout("fp8", 8),
        Layout("int32", 4, 32, codes="weight_packed"),
        Layout("int32", 4, codes="weight_packed", zero_points=True),
        packed_words("awq", 4, 64, zeros=True),
        packed_words("gptq", 8, 32, zeros=False),
    ]
)
seeds, sizes = st.integers(0, 2**16), st.sampled_from([1e-3, 0.05, 30.0])
quick = settings(max_examples=max(30, settings().max_examples // 2))


def rounded(layout, seed, size):
    normal, tails = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(seed))
    weight = size * normal * (0.3 * tails).exp()
    tensors = quantized(weight, layout, torch.bfloat16)
    actual, grid = dequantized(tensors, SHAPE).contiguous(), grid_of(tensors, SHAPE)
    return ExactPair(actual, grid, weight, Grid())


@quick
@given(layouts, seeds, sizes)
def test_rounding_to_nearest_costs_one_rounding_at_any_size(layout, seed, size):
    errors = rounded(layout, seed, size).errors(Frame())
    assert (errors.is_nearest, errors.strays, errors.zeroed) == (True, None, None)
    assert 0.85 < errors.coarseness < 1.2


@quick
@given(layouts, seeds, sizes, st.integers(0, SHAPE[0] - 1), st.integers(0, SHAPE[1] - 1))
def test_one_wild_weight_is_found_where_it_is(layout, seed, size, row, column):
    pair = rounded(layout, seed, size)
    pair.actual[row, column] += 3 * pair.reference[row].abs().max()
    strays = pair.errors(Frame()).strays
    assert (strays.rows.runs, strays.columns.runs) == ([(row, row + 1)], [(column, column + 1)])


@quick
@given(layouts, seeds, sizes)
def test_a_sketch_gives_the_error_that_the_weights_do(layout, seed, size):
    pair = rounded(layout, seed, size)
    rows, columns = (part.float() for part in sketch(pair.reference, SUMS))
    errors = SketchedPair(pair.actual, pair.grid, rows, columns, 0.0, False).errors(Frame())
    assert (errors.strays, errors.outliers) == (None, None)
    assert 0.75 < errors.error / pair.errors(Frame()).error < 1.3


@quick
@given(seeds, st.lists(st.sampled_from([(32,), (1, 32, 32), (1, 8, 8), (4, 8, 8)]), max_size=4))
def test_an_axis_and_its_dual_keep_dot_products(seed, shapes):
    torch.manual_seed(seed)
    steps = (torch.randn(shape) for shape in shapes)
    axis = Axis(tuple(one.exp() if one.ndim == 1 else torch.linalg.qr(one)[0] for one in steps))
    one, other = torch.randn(2, 3, 32)
    torch.testing.assert_close(axis(one) @ axis.dual(other).T, one @ other.T, atol=0.02, rtol=0)
    moved = axis(one) @ other.T
    torch.testing.assert_close(one @ axis.transposed(other).T, moved, atol=0.02, rtol=1e-3)
