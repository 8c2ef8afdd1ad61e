import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from quantcheck import QuantcheckError, load_report
from quantcheck._checks.registry import CHECKS, CODES
from quantcheck._report.text import printable
from zoo.store import ROOT

# Written by the first release. It must open in every later one, so never edit it.
VERSION_1 = Path(__file__).parents[1] / "report-version-1.json"
HOSTILE = "[bold red]x[/] \x1b[2J\x1b]0;title\x07 \u202e\x9b <b> :smile: [/nothing]"


def edited(tmp_path, **changes):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes))
    return path


def test_a_version_1_report_opens_whole(tmp_path):
    report = load_report(VERSION_1)
    assert (report.verdict, report.exit_code, report.first_divergent.layer) == ("fail", 1, 1)
    report.save(tmp_path / "again.json")

    def holds(saved, original):
        if isinstance(original, dict):
            return all(holds(saved[key], value) for key, value in original.items())
        if isinstance(original, list):
            return all(holds(*pair) for pair in zip(saved, original, strict=True))
        return saved == original

    assert holds(*(json.loads(path.read_text()) for path in (tmp_path / "again.json", VERSION_1)))


def test_new_keys_and_codes_survive(tmp_path):
    new = {"code": "from-the-future", "severity": "fail", "message": "m", "fix": "f", "more": 1}
    report = load_report(edited(tmp_path, findings=[new], novelty=[1]))
    assert (report.to_dict()["novelty"], report.to_dict()["findings"][0]["more"]) == ([1], 1)
    assert "from-the-future" in str(report)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade quantcheck"),
        ({"format_version": None}, "not a quantcheck report"),
        ({"verdict": "fine"}, "damaged report: verdict"),
    ],
)
def test_what_cannot_be_opened_says_why(tmp_path, changes, message):
    with pytest.raises(QuantcheckError, match=message):
        load_report(edited(tmp_path, **changes))


@pytest.mark.parametrize("verdict", ["fail", "inconclusive"])
def test_assert_ok_raises_with_the_place_and_the_fix(tmp_path, verdict):
    with pytest.raises(AssertionError, match=r"(?s)model\.layers\.1\..*Fix:"):
        load_report(edited(tmp_path, verdict=verdict)).assert_ok()
    assert load_report(edited(tmp_path, verdict="warn")).assert_ok() is None


def test_hostile_text_stays_text_in_the_terminal(tmp_path):
    data = json.loads(VERSION_1.read_text())
    place = {"layer": 1, "module": HOSTILE}
    finding = data["findings"][0] | {"message": HOSTILE, "fix": HOSTILE, "location": place}
    for generation in data["generations"]:
        generation["quantized"]["text"] = HOSTILE
    prompts = [prompt | {"text": HOSTILE} for prompt in data["prompts"]]
    changes = {"findings": [finding], "generations": data["generations"], "prompts": prompts}
    console = Console(force_terminal=True, width=300)
    with console.capture() as captured:
        console.print(load_report(edited(tmp_path, first_divergent=place, **changes)))
    shown = re.sub(r"\x1b\[[\d;]*m", "", captured.get())
    assert shown.count("[bold red]x[/] \\x1b[2J") >= 8
    assert ":smile:" in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e")


@given(st.text(st.characters()))
def test_printable_text_has_no_control_characters(text):
    assert not re.search("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2028]", printable(text))


def test_the_manual_lists_every_code_and_check():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("findings.md", "lint.md"))
    assert [name for name in (*CODES, *CHECKS) if f"| `{name}` |" not in manual] == []


def test_the_manual_has_each_code_among_its_own_kind():
    sections = (ROOT / "docs/findings.md").read_text().split("\n## ")
    titles = {"Defects": "defect", "Symptoms and loss": "symptom", "Warnings and notes": "note"}
    for title, kind in titles.items():
        (text,) = (section for section in sections if section.startswith(title))
        listed = re.findall(r"^\| `([\w-]+)` \|", text.partition("| `evidence.blame`")[0], re.M)
        assert {CODES[code].kind for code in listed} == {kind}
