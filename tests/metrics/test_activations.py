import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checks.probes.metrics import BANDS, band_columns, probe_rows, score_outputs
from quantcheck._checks.profiles.metrics import Profile, profile, score_profile
from quantcheck._metrics.activations import channel_shares, error_and_gain, summarize, token_errors

sources = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


@given(sources, st.floats(-4, 4))
def test_a_scaled_tensor_reads_as_its_factor(source, factor):
    expected = torch.randn(9, 20, generator=source)
    assert error_and_gain(expected * factor, expected) == pytest.approx(
        (abs(factor - 1), factor), abs=1e-4
    )


@given(sources)
def test_one_massive_token_does_not_hide_the_others(source):
    expected = torch.randn(9, 20, generator=source)
    actual = expected * 1.5
    actual[0] = expected[0] = expected[0] * 25_000
    assert summarize(token_errors(actual, expected)).median == pytest.approx(0.5)


@given(sources)
def test_own_error_is_about_the_update_and_not_the_residual_stream(source):
    before, update = torch.randn(2, 9, 200, generator=source) * torch.tensor([4, 1])[:, None, None]
    found = summarize(token_errors(before + 2 * update, before + update, before))
    assert (found.median, found.gain) == pytest.approx((1, 2), abs=1e-4)


def test_tokens_that_are_not_finite_count_as_wrong():
    assert (
        summarize(token_errors(torch.full((3, 4), torch.nan), torch.ones(3, 4))).median == torch.inf
    )


def test_each_token_has_an_equal_say_in_the_worst_channels():
    difference = torch.tensor([[3, 4, 0], [0, 0, 1e30], [torch.nan, 9, 0], [0, 0, 0]])
    assert channel_shares(difference).tolist() == pytest.approx([1.36 / 3, 0.64 / 3, 1 / 3])
    assert not channel_shares(torch.zeros(2, 3)).any()


@given(st.integers(1, 60_000))
def test_bands_cover_every_column_once(width):
    bands = band_columns(width)
    assert all(stop - start <= 128 for start, stop in bands)
    assert band_columns(width, len(bands)) == bands
    assert [start for start, _ in bands] == [0, *(stop for _, stop in bands[:-1])]
    assert bands[-1][1] == width


@pytest.mark.parametrize(
    ("width", "size"),
    # As recordings store them: in both formats, in format 2, and in format 1.
    [(576, 32), (4096, 64), (8192, 128), (14336, 128), (53248, 128), (14336, 256), (53248, 1024)],
)
def test_a_recorded_probes_bands_are_known_by_their_number(width, size):
    expected = torch.ones(BANDS.start + width // size, 4)
    expected[0] = 0
    actual = expected.clone()
    actual[-1] = 0
    assert score_outputs(actual, expected, width).band == (width - size, width)


@given(sources, st.integers(0, 39), st.integers(0, 7))
def test_a_probe_finds_the_bad_row_and_the_bad_group(source, row, group):
    weight, bias = torch.randn(40, 256, generator=source), torch.randn(40, generator=source)
    rows = probe_rows(torch.randn(50, 256, generator=source), source)
    bad_row, bad_group = weight.clone(), weight.clone()
    bad_row[row] *= 3
    bad_group[:, 32 * group : 32 * group + 32] = 0

    def score(faulty):
        return score_outputs(rows @ faulty.T + bias, rows @ weight.T + bias, 256)

    assert score(weight).error == 0
    assert score(bad_row).row == row
    assert score(bad_group).band == (32 * group, 32 * group + 32)
    assert score(bad_group).band_gain < 0.5


@given(sources, st.integers(0, 299))
def test_a_row_that_writes_a_massive_activation_is_judged_by_that_value(source, row):
    weight, real = torch.randn(300, 256, generator=source), torch.randn(50, 256, generator=source)
    weight[:, 0], weight[row, 0], real[0, 0] = 0, 10, 1000
    rows = probe_rows(real, source)
    traded = weight.clone()
    traded[row, 1:] = 3 * torch.randn(255, generator=source)
    lost, other = traded.clone(), traded.clone()
    lost[row, 0] = 5
    other[row - 1] *= 3

    def score(changed):
        return score_outputs(rows @ changed.T, rows @ weight.T, 256)

    assert score(traded).row_error == 0
    assert (score(lost).row, score(lost).row_error > 1) == (row, True)
    assert score(other).row == (row - 1) % 300


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.5, 2.0]), st.integers(0, 3), st.booleans())
def test_a_profile_places_a_bad_group(seed, factor, group, writes):
    source = torch.Generator().manual_seed(seed)
    matrix, *mixes = (torch.randn(128, n, generator=source) for n in (128, 16, 16))
    broken = matrix + 0.1 * torch.randn(128, 128, generator=source)
    (broken.T if writes else broken)[:, 32 * group : 32 * group + 32] *= factor
    stored = profile(matrix, *mixes)
    packed = torch.cat([stored.inner, stored.residual, stored.sums]).bfloat16()
    expected = Profile.unpacked(packed, 128)
    score = score_profile(profile(broken, *mixes), expected, writes=writes, is_rotated=False)
    assert score.band == (32 * group, 32 * group + 32)
    assert score.band_gain == pytest.approx(factor, abs=0.06)
