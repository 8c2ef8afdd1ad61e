import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checks.logits.metrics import compare_logits
from reference import logits as plain


@st.composite
def logit_pairs(draw):
    source = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.integers(1, 30)), draw(st.sampled_from([2, 17, 1000, 40_000]))
    reference = torch.randn(shape, generator=source) * draw(st.floats(0.1, 8))
    quantized = reference + torch.randn(shape, generator=source) * draw(st.floats(0, 4))
    return reference, quantized, torch.randint(shape[1], shape[:1], generator=source)


@given(logit_pairs())
def test_it_matches_the_plain_float64_definitions(pair):
    reference, quantized, targets = (tensor.numpy() for tensor in pair)
    found = {name: column.double().numpy() for name, column in compare_logits(*pair).items()}
    assert found["kl"] == pytest.approx(plain.kl_by_token(reference, quantized), rel=1e-3, abs=2e-5)
    for side, logits in (("reference", reference), ("quantized", quantized)):
        assert found[f"entropy_{side}"] == pytest.approx(plain.entropy(logits), rel=1e-4, abs=2e-5)
    assert found["logit_error"] == pytest.approx(
        (quantized - reference).std(1) / reference.std(1), rel=1e-2, abs=1e-4
    )
    assert found["agrees"].mean() == plain.top1_agreement(reference, quantized)
    perplexity = np.exp(found["nll_quantized"].mean())
    assert perplexity == pytest.approx(plain.perplexity(quantized, targets), rel=1e-4)


@given(logit_pairs(), st.floats(-50, 50))
def test_shifting_the_logits_changes_nothing(pair, shift):
    reference, _, targets = pair
    found = compare_logits(reference, reference + shift, targets)
    assert 0 <= found["kl"].min() <= found["kl"].max() < 1e-4
    torch.testing.assert_close(
        found["entropy_quantized"], found["entropy_reference"], atol=1e-3, rtol=0
    )


def test_a_nan_is_never_agreement_or_a_small_kl():
    reference, quantized = torch.tensor([[5.0, 0.0]]), torch.tensor([[torch.nan, 0.0]])
    found = compare_logits(reference, quantized, torch.tensor([0]))
    assert found["kl"].isnan().all()
    assert not found["agrees"].any()


def test_probability_on_padding_counts_against_quant():
    found = compare_logits(torch.zeros(1, 2), torch.zeros(1, 4), torch.tensor([0]))
    assert found["kl"].item() == pytest.approx(np.log(2))


def test_a_token_that_both_mask_adds_nothing():
    masked = torch.tensor([[1.0, -torch.inf, 0.0]])
    assert compare_logits(masked, masked, torch.tensor([0]))["kl"].item() == 0


@given(logit_pairs())
def test_the_choices_are_the_likeliest_tokens_in_order(pair):
    found = compare_logits(*pair)
    for side, logits in zip(("reference", "quantized"), pair, strict=False):
        chances = logits.double().softmax(-1)
        expected = chances.topk(min(3, logits.shape[1])).values
        for actual in (chances.gather(1, found[f"choices_{side}"]), found[f"probabilities_{side}"]):
            torch.testing.assert_close(actual.double(), expected, rtol=1e-3, atol=1e-9)


def test_a_suppressed_token_costs_what_the_reference_gave_it():
    reference = torch.tensor([[0.0, 0.0, -30.0], [0.0, 0.0, 0.0]])
    quantized = reference.index_fill(1, torch.tensor([2]), -torch.inf)
    found = compare_logits(reference, quantized, torch.tensor([0, 2]))
    assert found["kl"][0] < 1e-6
    assert found["kl"][1] > 30
    assert all(column.isfinite().all() for column in found.values())


def test_masked_tokens_and_a_short_last_run_give_real_and_different_choices():
    logits = torch.full((1, 130), -torch.inf)
    logits[0, 129] = 0
    found = compare_logits(logits, logits, torch.tensor([129]))
    assert found["choices_reference"].tolist() == [[129, 0, 1]]
    assert found["probabilities_reference"][0].tolist() == pytest.approx([1, 0, 0], abs=1e-40)


def test_tied_choices_come_in_the_order_that_agreement_counts():
    tied, clear = torch.ones(1, 50), torch.eye(50)[:1]
    found = compare_logits(tied, clear, torch.tensor([0]))
    assert found["agrees"].all()
    assert found["choices_reference"][0, 0] == found["choices_quantized"][0, 0]
    assert len(set(found["choices_reference"][0].tolist())) == 3
