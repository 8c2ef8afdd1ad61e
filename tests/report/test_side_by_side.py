import numpy as np
import pytest
import typer
from scipy import stats
from typer.testing import CliRunner

from quantcheck import QuantcheckError, side_by_side
from quantcheck._cli.show import show
from tests.report import reports
from tests.report.reports import EXAMPLE, VERSION_1, opened


def test_kl_is_paired_by_prompt_whatever_the_order(tmp_path):
    first, second = reports.example(), reports.example()
    rises = np.random.default_rng(0).normal(0.1, 0.05, len(first["prompts"]))
    for before, after, rise in zip(first["prompts"], second["prompts"], rises, strict=True):
        before["tokens"] = after["tokens"] = 20
        after["kl_mean"] += rise
    # Another prompt, and an answer of another length, are not the same text.
    second["prompts"][0] |= {"digest": "other", "kl_mean": 1e3}
    second["prompts"][1] |= {"tokens": 21, "kl_mean": 1e3}
    second["prompts"].reverse()
    second["run"]["quantized"] |= {"source": "out/other", "weight_bytes": 123}
    both = side_by_side(opened(first, tmp_path / "a.json"), opened(second, tmp_path / "b.json"))
    row, shared = both.table.loc["out/other"], rises[2:]
    assert (row.paired_prompts, row.weight_bytes) == (len(shared), 123)
    assert row.difference == pytest.approx(shared.mean())
    interval = stats.ttest_1samp(shared, 0).confidence_interval()
    assert (row.difference_low, row.difference_high) == pytest.approx(tuple(interval))
    assert both.figure("size").data[-1].x == (123,)
    assert [trace.name for trace in both.figure("layers").data] == list(both.table.index)


def test_what_cannot_be_paired_says_why(tmp_path):
    other, broken = reports.example(), reports.example()
    other["run"]["reference"]["files"]["model.safetensors"] = "0" * 64
    broken["prompts"][3]["kl_mean"] = None
    lint = reports.bare("lint", "fail", "code")
    rest = [opened(data, tmp_path / "report.json") for data in (other, broken, lint)]
    together = side_by_side(EXAMPLE, VERSION_1, *rest)
    assert together.table.difference[1:].isna().all()
    assert together.table.index.is_unique
    together.save_markdown(tmp_path / "all.md")
    for expected in (
        "no prompt digests",
        "another reference",
        "| not finite |",
        "no KL was measured",
    ):
        assert expected in (tmp_path / "all.md").read_text("utf-8")


@pytest.mark.parametrize("args", [(), ([EXAMPLE, EXAMPLE],)])
def test_it_takes_reports_one_to_an_argument(args):
    with pytest.raises(QuantcheckError, match="one to an argument"):
        side_by_side(*args)


def run_show(*argv):
    app = typer.Typer()
    app.command()(show)
    return CliRunner().invoke(app, list(map(str, argv)), catch_exceptions=False)


def test_show_exits_with_0_for_a_report_that_failed(tmp_path):
    done = run_show(VERSION_1)
    assert (done.exit_code, done.output.split()[0]) == (0, "FAIL")
    opened(reports.hostile(), tmp_path / "hostile.json")
    several = run_show(EXAMPLE, tmp_path / "hostile.json").output
    assert "Paired KL" in several
    assert not set(several) & set(reports.CONTROLS)
    page, text = tmp_path / "all.html", tmp_path / "all.md"
    assert run_show(EXAMPLE, VERSION_1, "--html", page, "--markdown", text).exit_code == 0
    assert "2 candidates side by side" in page.read_text("utf-8")
    assert text.read_text("utf-8").count("### What was run") == 2


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("saved --html saved", "would overwrite the report in saved"),
        ("saved --html new --markdown link", "would overwrite the report in saved"),
        ("saved --html new --markdown ./new", "would overwrite the file that --html writes"),
        ("--html other.json saved", "other.json names a report"),
        ("saved --html new --markdown missing/new", "Can't write missing/new"),
        ("saved missing --html new", "Can't read missing"),
    ],
)
def test_show_refuses_before_it_writes_anything(tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(tmp_path)
    for name in ("saved", "other.json"):
        (tmp_path / name).write_bytes(VERSION_1.read_bytes())
    (tmp_path / "link").symlink_to("saved")
    with pytest.raises(QuantcheckError, match=message):
        run_show(*argv.split())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [VERSION_1.read_bytes()] * 3
