"""Recordings and reports that release 0.1 made with each preset's built-in prompts."""

import shutil
from pathlib import Path

import pytest

import quantcheck
from quantcheck._options.presets import PRESETS

# Written once by 0.1, and never again: a tiny model, its W4A16 copy, and for each preset the
# model's recording and the copy's report.
STORED = Path(__file__).with_name("version-4-presets.tar.xz")
HERE = {"engine": "transformers", "progress": False}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    shutil.unpack_archive(STORED, folder := tmp_path_factory.mktemp("presets"))
    return folder


@pytest.mark.parametrize("preset", PRESETS)
def test_the_recording_and_the_baseline_still_work(engine_here, stored, preset):
    baseline, quantized = stored / f"{preset}.json", stored / "w4a16"
    earlier = quantcheck.load_report(baseline).logits
    recorded = quantcheck.compare(stored / preset, quantized, baseline=baseline, **HERE)
    live = quantcheck.compare(
        stored / "model", quantized, preset=preset, max_new_tokens=8, baseline=baseline, **HERE
    )
    for report in (recorded, live):
        assert report.exit_code == 0, report
        assert "kl-regression" not in [finding.code for finding in report.findings]
        assert report.logits.tokens == pytest.approx(earlier.tokens, abs=16)
        assert report.logits.kl_mean == pytest.approx(earlier.kl_mean, rel=0.1)
    assert len(live.prompts) > len(recorded.prompts)
    assert live.judged(baseline=baseline).verdict == live.verdict
