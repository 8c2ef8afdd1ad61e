"""A stored scheme is shown under the name that the field has for it, and is stored unchanged."""

import json

import pytest

from quantcheck import load_report, side_by_side
from tests.report import reports
from tests.report.reports import EXAMPLE, VERSION_1, opened

FROZEN = (EXAMPLE, VERSION_1, VERSION_1.with_name("report-version-1-with-budgets.json"))
NAMES = {"int4/32 weights": "W4A16 (INT4, group 32)", "unquantized": "unquantized"}


def saved_text(save, path):
    save(path)
    return path.read_text("utf-8")


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.name)
def test_every_view_of_a_frozen_report_has_the_display_name(tmp_path, path):
    report, stored = load_report(path), json.loads(path.read_text())["run"]["format"]
    both, layer = side_by_side(report, report), report.layer(0)
    views = {
        "terminal": str(report),
        "notebook": report._repr_html_(),
        "html": saved_text(report.save_html, tmp_path / "page"),
        "markdown": saved_text(report.save_markdown, tmp_path / "page"),
        "model card": saved_text(report.save_model_card, tmp_path / "page"),
        "layer": repr(layer),
        "layer in a notebook": layer._repr_html_(),
        "side by side in a notebook": both._repr_html_(),
        "side by side in markdown": saved_text(both.save_markdown, tmp_path / "page"),
    }
    for name, text in views.items():
        assert NAMES[stored] in text, name
    assert "<td>int4/32 weights</td>" not in views["html"]
    assert "| int4/32 weights |" not in views["markdown"]


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.name)
def test_the_json_and_the_dataframes_keep_the_stored_scheme(path):
    report, data = load_report(path), json.loads(path.read_text())
    assert report.to_dict()["run"]["format"] == report.run.format == data["run"]["format"]
    assert list(side_by_side(report).table.format) == [data["run"]["format"]]
    assert list(report.modules.scheme) == [module["scheme"] for module in data["modules"]]


@pytest.mark.parametrize(
    ("stored", "shown"),
    [("fp4/16 weights, fp4/16 activations", "NVFP4 (W4A4)"), ("a later format", "a later format")],
)
def test_lints_footer_names_the_format(tmp_path, stored, shown):
    data = reports.bare("lint", "fail", "bad-scale")
    data["run"] |= {"vllm_version": "0.30", "format": stored}
    assert f"on a GPU · {shown} · " in str(opened(data, tmp_path / "report.json"))
