import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from quantcheck._checks.generation.metrics import debris_share, longest_loop, scripts
from quantcheck._metrics.statistics import mean, mean_interval, sign_test


@given(st.lists(st.lists(st.floats(0, 50), min_size=1, max_size=9), min_size=2, max_size=9))
def test_the_interval_holds_the_mean(groups):
    low, high = mean_interval(groups)
    assert 0 <= low <= mean([value for group in groups for value in group]) + 1e-9 <= high + 2e-9


def test_the_interval_covers_the_truth_when_prompts_differ():
    source = np.random.default_rng(0)

    def covers():
        levels = source.normal(5, 1, 14)
        low, high = mean_interval(
            [source.normal(level, 0.5, source.integers(10, 60)) for level in levels]
        )
        return low <= 5 <= high

    assert 0.91 < np.mean([covers() for _ in range(1000)]) < 0.98


@given(st.integers(1, 40), st.integers(0, 40))
def test_the_sign_test_is_the_binomial_one(worse, better):
    expected = stats.binomtest(worse, worse + better, alternative="greater").pvalue
    assert sign_test(worse, better) == pytest.approx(expected)


@given(st.text(max_size=30), st.text(min_size=1, max_size=20), st.integers(3, 9))
def test_a_loop_is_measured_wherever_it_lies(start, piece, times):
    text = start + piece * times
    assert len(piece) * times <= longest_loop(text + start).length <= len(text + start)


@given(st.text())
def test_any_text_can_be_measured(text):
    piece, length = longest_loop(text)
    assert (piece * len(text))[:length] in text
    assert 0 <= debris_share(text) <= 1
    assert len(scripts(text)) <= len(text)


def test_japanese_is_one_script():
    assert scripts("日本の四季はとてもキレイです") == {"CJK"}
