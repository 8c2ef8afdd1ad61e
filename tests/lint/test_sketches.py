import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._lint.drift.pairing import BLOCK_ELEMENTS
from quantcheck._lint.drift.sketches import sketch


@given(st.integers(0, 2**31), st.integers(1, BLOCK_ELEMENTS), st.floats(-3, 3), st.floats(0.01, 1))
def test_two_sketches_differ_by_what_their_tensors_do(seed, length, mean, noise):
    before, change = np.random.default_rng(seed).standard_normal((2, length), np.float32)
    before, after = (
        before + np.float32(mean),
        before + np.float32(mean) + np.float32(noise) * change,
    )

    def relative(after, before):
        return np.linalg.norm(after - before) / np.linalg.norm(before)

    assert relative(sketch(after), sketch(before)) == pytest.approx(
        relative(after, before), rel=0.2
    )
