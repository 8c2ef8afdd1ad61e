"""A recording from before the `weights` check gives the verdicts that it always gave."""

import shutil
from pathlib import Path

import pytest

import quantcheck
from zoo.command import defects

pytestmark = pytest.mark.engine

# Written once by the release that had format 4: two experts, and an MTP head's projection and norm.
ARCHIVE = Path(__file__).parents[2] / "recording/version-4-experts.tar.xz"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
HERE = {"engine": "transformers", "progress": False}


@pytest.fixture
def stored(engine_here, tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path / "stored")
    return tmp_path / "stored/recording", tmp_path / "stored/model"


def test_a_healthy_model_passes_with_a_note(stored):
    recording, model = stored
    report = quantcheck.compare(recording, model, strict=True, **HERE)
    assert (report.exit_code, report.coverage.uncovered) == (0, []), report
    assert "Record the reference again" in str(report).replace("\n      ", " ")
    assert {check.name: check.status for check in report.checks}["weights"] == "not-applicable"


def faults_of(recording, folder):
    found = defects(quantcheck.compare(recording, folder, **HERE).to_dict())
    return {(defect["code"], defect["location"]["module"]) for defect in found}


def test_its_profiles_and_sketches_still_name_faults(stored, changed):
    def spoil(copy):
        for module in (EXPERT, "mtp.norm"):
            copy.multiply(module, 1.5)

    def spoil_quantized(copy):
        copy.in_int8(r"mtp\.fc")
        for module in ("mtp.fc", "model.norm"):
            copy.multiply(module, 1.5)

    recording, model = stored
    expected = {("layer-diverges", EXPERT), ("layer-diverges", "mtp.norm")}
    assert faults_of(recording, changed(model, spoil)) == expected
    expected = {("layer-diverges", "mtp.fc"), ("tensor-drift", "model.norm")}
    assert faults_of(recording, changed(model, spoil_quantized)) >= expected
