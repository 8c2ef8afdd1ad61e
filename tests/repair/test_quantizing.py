import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checkpoint.formats.layouts import Layout, needs, packed_words
from quantcheck._checkpoint.quantizing import can_quantize, quantized
from quantcheck._checkpoint.stored import dequantized

LAYOUTS = [
    *(
        Layout("int32", b, g, zero_points=z, codes="weight_packed")
        for b in (4, 8)
        for g in (32, None)
        for z in (False, True)
    ),
    *(packed_words("gptq", bits, 32, zeros) for bits in (4, 8) for zeros in (False, True)),
    packed_words("awq", 4, 32, True),
    Layout("int8", 8),
    Layout("fp8", 8),
]


@pytest.mark.parametrize(
    "layout", LAYOUTS, ids=lambda layout: f"{layout.packing} {layout} {layout.zero_points}"
)
@given(seed=st.integers(0, 999), size=st.sampled_from([1e-3, 1.0]), offset=st.integers(0, 1))
def test_a_weight_comes_back_from_the_tensors_that_lint_asks_for(layout, seed, size, offset):
    weight = size * torch.randn(16, 64, generator=torch.Generator().manual_seed(seed))
    weight[3] = 0
    assert can_quantize(layout, weight.shape)
    tensors, wanted = quantized(weight, layout, torch.bfloat16, offset), needs(layout, 16, 64)
    assert {name for name, need in wanted.items() if not need.optional} <= tensors.keys()
    assert all(tuple(tensor.shape) == wanted[name].shape for name, tensor in tensors.items())
    error = (dequantized(tensors, (16, 64), offset) - weight).norm() / weight.norm()
    assert error < (0.14 if layout.bits == 4 else 0.04 if layout.packing == "fp8" else 0.01)
