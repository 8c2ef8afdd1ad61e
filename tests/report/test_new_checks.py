"""No view has a list of checks or codes, so a check that it has never heard of shows too."""

import pytest

from tests.report import reports
from tests.report.reports import opened

FINDING = {"code": "toy-defect", "message": "The toy is broken.", "fix": "Fix the toy."}


def text_of(data, form, tmp_path):
    report = opened(data, tmp_path / "report.json")
    if form == "terminal":
        return str(report)
    getattr(report, f"save_{form}")(tmp_path / "page")
    return (tmp_path / "page").read_text("utf-8")


def with_check(**check):
    data = reports.bare("compare", "warn", "")
    return data | {"findings": [], "checks": [{"name": "toy-check", **check}]}


@pytest.mark.parametrize("form", ["terminal", "html", "markdown"])
def test_a_new_finding_is_shown_with_its_fix(tmp_path, form):
    data = with_check(status="ran") | {"findings": [FINDING | {"severity": "warn"}]}
    text = text_of(data, form, tmp_path)
    assert [part for part in FINDING.values() if part not in text] == []


@pytest.mark.parametrize(
    ("form", "shown"),
    [
        ("terminal", "SKIP  toy-check: no toy"),
        ("html", "<td>toy-check</td><td>skipped</td><td>no toy</td>"),
        ("markdown", "| toy-check | skipped | no toy |"),
        ("model_card", "| Not tested | toy-check, task accuracy |"),
    ],
)
def test_a_new_check_that_was_skipped_is_named(tmp_path, form, shown):
    assert shown in text_of(with_check(status="skipped", reason="no toy"), form, tmp_path)


@pytest.mark.parametrize(
    ("form", "shown"),
    [
        ("html", "<td>Checks that ran</td><td>toy-check</td>"),
        ("markdown", "| Checks that ran | toy-check |"),
        ("model_card", "| Checks that ran | toy-check |"),
    ],
)
def test_a_new_check_that_ran_is_named(tmp_path, form, shown):
    assert shown in text_of(with_check(status="ran"), form, tmp_path)
