import math

import pytest

from quantcheck._checks.logits.records import LogitsRecord
from tests.judge.saved import INT8, judged
from zoo.command import codes
from zoo.frozen import thawed


@pytest.mark.parametrize(("kl", "is_noted"), [(0.03, True), (math.nan, False)])
def test_a_kernels_loss_is_noted_only_beside_a_finite_kl(kl, is_noted):
    evidence = thawed(INT8)
    evidence.measured.of(LogitsRecord).int8_kernel_kl = kl, 2 * kl
    assert ("kernel-loss" in codes(judged(evidence))) == is_noted
