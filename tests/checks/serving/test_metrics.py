"""KL estimated from a server's top logprobs, and logits rebuilt from a recording."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from quantcheck._checks.logits.stored_lm_head import StoredLMHead
from quantcheck._checks.serving.measure.recorded import logprobs
from quantcheck._checks.serving.metrics import estimate, kl_between
from quantcheck._recording.tensors import TensorFiles

SEEDS = st.integers(0, 10**6)


def pair(seed, noise, size=300):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.standard_normal(size)
    return log_softmax(logits), log_softmax(logits + noise * rng.standard_normal(size))


def estimated(p, q, count):
    top = np.argsort(-q)[:count]
    others = np.setdiff1d(np.argsort(-p)[:3], top)
    return estimate(p[top], q[top], p[others], -np.exp(p) @ p, count)


@given(SEEDS, st.floats(0, 10), st.sampled_from([5, 20]))
def test_the_lower_bound_is_never_above_exact_kl(seed, noise, count):
    p, q = pair(seed, noise)
    found = estimated(p, q, count)
    assert found.lower_bound <= min(found.kl, np.exp(p) @ (p - q) + 1e-5)


@given(SEEDS, st.floats(0, 2))
def test_with_every_token_known_the_estimate_is_exact(seed, noise):
    p, q = pair(seed, noise)
    exact, found = np.exp(p) @ (p - q), estimated(p, q, len(p))
    assert (found.kl, found.entropy) == pytest.approx((exact, -np.exp(q) @ q), abs=1e-4)
    assert kl_between(dict(enumerate(p)), dict(enumerate(q))) == pytest.approx(exact, abs=1e-4)


def test_on_average_the_top_twenty_give_nearly_all_of_the_kl():
    pairs = [pair(seed, 0.4, 5000) for seed in range(200)]
    exact = sum(np.exp(p) @ (p - q) for p, q in pairs)
    assert sum(estimated(p, q, 20).kl for p, q in pairs) == pytest.approx(exact, rel=0.1)


def test_a_flat_answer_is_far_from_a_sure_one_though_they_share_no_token():
    p, q = log_softmax(np.r_[20.0, np.zeros(999)]), log_softmax(np.linspace(0, 0.1, 1000))
    assert estimated(p, q, 20).lower_bound > 6
    assert kl_between({0: p[0], 1: p[1]}, {998: q[998], 999: q[999]}) > 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("finish", [(None, 1.0), (3.0, 0.5)])
def test_numpy_rebuilds_the_logits_that_the_worker_does(tmp_path, dtype, finish):
    rng = torch.Generator().manual_seed(0)
    lm_head, hidden, bias = (
        torch.randn(shape, generator=rng).to(dtype) for shape in ((50, 16), (7, 16), (50,))
    )
    TensorFiles(tmp_path).write(
        "head", {"00000": lm_head[:30], "00001": lm_head[30:], "bias": bias}
    )
    expected = StoredLMHead([lm_head], bias, *finish).logits(hidden).float().log_softmax(1)
    found = np.stack(list(logprobs(tmp_path, hidden.float().numpy(), finish)))
    assert np.median(abs(found - expected.numpy())) < 1e-3
    assert found == pytest.approx(expected.numpy(), abs=0.07)
