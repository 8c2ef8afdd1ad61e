"""Parts that no prompt runs are compared from the files."""

import pytest

import quantcheck
from zoo import short
from zoo.command import defects, places
from zoo.drafting import with_mtp_head

pytestmark = pytest.mark.engine

AUDIO = "thinker.audio_tower.layers.0"


def assert_covered(report):
    assert (report["verdict"], report["coverage"]["uncovered"]) == ("pass", []), report["stdout"]


def test_a_draft_head_is_held_to_a_recording(compare_here, tiny_model, changed, tmp_path):
    reference, recording = changed(tiny_model("qwen3_5"), with_mtp_head), tmp_path / "recording"
    quantcheck.record(reference, recording, engine="transformers", **short.KEYWORDS)
    twin = changed(reference, lambda copy: copy.in_int8(r"mtp.*_proj"))
    assert_covered(compare_here(recording, twin))
    modules = ["mtp.layers.0.mlp.down_proj", "mtp.fc"]

    def spoil(copy):
        for module in modules:
            copy.multiply(module, 1.5)

    report = compare_here(recording, changed(twin, spoil))
    assert sorted(places(report)) == sorted(modules), report["stdout"]
    assert any("are 1.5 times" in defect["message"] for defect in defects(report))


def test_an_audio_tower_is_dequantized(compare_here, tiny_model, changed):
    reference = tiny_model("qwen3_omni_moe")
    twin = changed(reference, lambda copy: copy.in_int8(r".*audio_tower\.layers.*(proj|fc\d)"))
    assert_covered(compare_here(reference, twin))
    report = compare_here(reference, changed(twin, lambda copy: copy.multiply(f"{AUDIO}.fc2", 1.5)))
    assert places(report) == [f"{AUDIO}.fc2"], report["stdout"]
    assert "are 1.5 times" in defects(report)[0]["message"]

    def smoothed(copy):
        copy.multiply(f"{AUDIO}.final_layer_norm", 0.5)
        copy.tensors[f"{AUDIO}.final_layer_norm.bias"] *= 0.5
        copy.multiply(f"{AUDIO}.fc1", 2)

    assert_covered(compare_here(reference, changed(twin, smoothed)))


@pytest.mark.parametrize("waiver", ["draft-head-lost", "missing-tensor"])
def test_a_lost_draft_head_is_one_fault_under_both_of_its_codes(tiny_model, changed, waiver):
    whole = changed(tiny_model("qwen3_5"), with_mtp_head)
    lost = changed(whole, lambda copy: copy.replace("mtp", {}))
    report = quantcheck.lint(lost, reference=whole, progress=False)
    found = [(finding.code, finding.severity, finding.caused_by) for finding in report.findings]
    assert found == [("draft-head-lost", "warn", None), ("missing-tensor", "warn", 0)]
    assert report.judged(strict=True, allow=[waiver]).exit_code == 0
    speculating = """--speculative-config '{"method": "mtp"}'"""
    assert quantcheck.lint(lost, reference=whole, engine_args=speculating).verdict == "fail"
