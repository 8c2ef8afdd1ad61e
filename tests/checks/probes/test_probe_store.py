"""What a recording leaves out of its probes changes no finding."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checks.probes.metrics import BandOutputs, band_stride, probe_rows, score_outputs
from quantcheck._checks.probes.probe_store import StoredProbes, stored_inputs, stored_outputs
from quantcheck._schema.measurements import ProjectionFacts

CPU = torch.device("cpu")


def stored(outputs, stride):
    sizes = {"in_features": 0, "out_features": outputs.shape[1], "input_crest": 1, "probe_rms": 1}
    fact = ProjectionFacts(site="0.up", norm=None, producer=None, band_stride=stride, **sizes)
    return StoredProbes(stored_outputs("answer", fact, outputs), CPU).outputs("answer", fact)


@given(st.integers(1, 12_000), st.integers(0, 99))
def test_rows_come_back_as_they_were(width, seed):
    source = torch.Generator().manual_seed(seed)
    rows = probe_rows(torch.randn(9, width, generator=source), source).bfloat16()
    assert StoredProbes(stored_inputs("norm", rows), CPU).inputs("norm").equal(rows.float())


@given(st.integers(1, 300_000))
def test_a_sample_has_about_a_thousand_outputs_and_an_odd_stride(outputs):
    stride = band_stride(outputs)
    assert stride % 2
    assert stride == 1 if outputs <= 4096 else 800 < outputs / stride < 1250


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("factor", [1, 0, 0.5, 2])
def test_a_band_is_scored_alike_from_a_sample_of_the_outputs(factor, is_rotated):
    source, stride = torch.Generator().manual_seed(0), 3
    weight, noise = torch.randn(2, 1536, 512, generator=source)
    bias, rows = 3 * noise[:, 0], probe_rows(torch.randn(9, 512, generator=source), source)
    changed = weight + 0.1 * noise
    changed[:, 96:128] *= factor
    rotation = torch.eye(1536)
    if is_rotated:
        rotation = torch.block_diag(*[torch.linalg.qr(noise[:64, :64]).Q] * 24)
    expected, actual = rows @ weight.T + bias, (rows @ changed.T + bias) @ rotation
    whole = score_outputs(actual, expected @ rotation, 512)
    known = BandOutputs(stride, rotation if is_rotated else None)
    sampled = score_outputs(actual, stored(expected, stride) @ rotation, 512, known)
    assert sampled.band_error == pytest.approx(whole.band_error, rel=0.15)
    assert (sampled.error, sampled.row_error) == (whole.error, whole.row_error)
    if factor != 1:
        assert sampled.band == whole.band == (96, 128)
        assert sampled.band_gain == pytest.approx(whole.band_gain, abs=0.03)
