"""Every rule on tiny checkpoints that the real quantizers wrote."""

import pytest

from tests.conftest import TINY_RECIPES
from zoo.command import codes, finding
from zoo.lint_cases import CASES

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("recipe", TINY_RECIPES)
def test_what_the_quantizers_write_passes(lint, tiny_model, tiny_quantized, recipe):
    report = lint(tiny_quantized[recipe], reference=tiny_model())
    # NVFP4 has static input scales, which lint can't judge.
    notes = {"not-checked"} if recipe == "nvfp4" else {"dtype-narrowed"}
    assert set(codes(report)) <= notes, report["stdout"]
    assert {check["status"] for check in report["checks"] if check["name"].startswith("lint")} == {
        "ran"
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.code}: {case.what}")
def test_a_fault_is_named_and_its_twin_passes(lint, tiny_model, tiny_quantized, tmp_path, case):
    faulty, twin = case.build(tiny_quantized.get(case.base) or tiny_model(case.base), tmp_path)
    report = lint(faulty, reference=twin if case.is_drift else None, **case.flags)
    found = finding(report, case.code)
    assert found["severity"] == case.severity, report["stdout"]
    assert (found["location"] and found["location"]["module"]) == case.module, report["stdout"]
    assert report["exit_code"] == (case.severity == "fail")
    assert {found["code"] for found in report["findings"] if found["severity"] == "fail"} <= {
        case.code
    }
    healthy = lint(twin, **case.flags)
    assert healthy["exit_code"] == 0, healthy["stdout"]
    assert case.code not in codes(healthy)
