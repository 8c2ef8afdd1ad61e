import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checks.range.capture import RangeHooks


@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([1, 7, 64, 40_000]),
    st.lists(
        st.tuples(st.floats(0, 0.999), st.sampled_from(["nan", "inf", "-inf", "-9e3"])), max_size=3
    ),
    st.booleans(),
)
def test_one_bad_value_anywhere_is_counted(dtype, width, planted, is_a_view):
    whole = torch.randn(3, 2 * width, generator=torch.Generator().manual_seed(0)).to(dtype)
    values = whole[:, :width] if is_a_view else whole
    for share, value in planted:
        values[divmod(int(share * values.numel()), values.shape[1])] = float(value)
    hooks = RangeHooks()
    hooks.add("site", values)
    (found,) = hooks.result()
    assert found.non_finite == int((~values.isfinite()).sum())
    assert found.absmax == pytest.approx(float(values.nan_to_num(0, 0, 0).abs().max()))
