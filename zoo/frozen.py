"""The zoo's evidence as JSON, so that rules can be tested on it with no engine."""

import json
import lzma
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from pydantic import TypeAdapter

from quantcheck._checks.evidence import Evidence
from quantcheck._judge.judge import judge
from zoo.store import ROOT

EVIDENCE = ROOT / "tests/judge/zoo-evidence.json.xz"
VERDICTS = ROOT / "tests/judge/zoo-verdicts.json"
ADAPTER = TypeAdapter(Evidence)
_FROM_FILES = ("weights-differ", "tensor-drift")
# Most of the bytes, and only for show.
_UNJUDGED = {
    *("choices_reference", "choices_quantized", "probabilities_reference"),
    *("probabilities_quantized", "spellings", "token_drift", "token_own_error", "replayed_text"),
    *("worst_channels", "embedding_ids", "files"),
}


def as_json(evidence):
    """Return evidence as JSON, with NaN and infinity as Python writes them."""
    return json.dumps(ADAPTER.dump_python(evidence), default=str)


@contextmanager
def noting():
    """Yield a list that collects the thinned evidence of each run in this process."""
    noted = []

    def judge_and_note(evidence, gate):
        noted.append(thinned(evidence))
        return judge(evidence, gate)

    with patch("quantcheck._commands.settings.judge", judge_and_note):
        yield noted


def thinned(evidence):
    """Return evidence as JSON data, to three digits, without folder names or display-only keys."""

    def thin(value):
        if isinstance(value, dict):
            if "nll_reference" in value:
                value = value | {"text": []}
            if "schemes" in value:
                headers = {name: ["", *header[1:3]] for name, header in value["tensors"].items()}
                value = value | {"tensors": headers}
            return {key: thin(item) for key, item in value.items() if key not in _UNJUDGED}
        if isinstance(value, list):
            return list(map(thin, value))
        if isinstance(value, str) and value.startswith("/"):
            return Path(value).name
        return float(f"{value:.3g}") if isinstance(value, float) else value

    data = thin(json.loads(as_json(evidence)))
    for problem in data["problems"]:
        problem["message"] = problem["message"].rpartition("/")[2]
    return data


def outcome(report):
    """Return what is pinned of a report: its verdict, place and codes."""
    codes = sorted(f"{finding['severity']} {finding['code']}" for finding in report["findings"])
    return [report["verdict"], (report["first_divergent"] or {}).get("module"), codes]


def missed(report, linted):
    """The codes that `lint --reference` warns of or fails, and that `compare` lacks.

    A fault in the files that a probe sees too is reported under the probe's code.
    """
    ours, lints = (
        [finding for finding in of["findings"] if finding["severity"] != "info"]
        for of in (report, linted)
    )
    probed = [finding["location"] for finding in ours if finding["code"] == "layer-diverges"]
    left = {
        finding["code"]
        for finding in lints
        if finding["code"] not in _FROM_FILES or finding["location"] not in probed
    }
    return sorted(left - {finding["code"] for finding in ours})


def freeze(cases):
    """Write the evidence and verdict files from `{name: (thinned evidence, report)}`."""
    save({name: case[0] for name, case in cases.items()}, EVIDENCE)
    rows = (f" {json.dumps(name)}: {json.dumps(outcome(case[1]))}" for name, case in cases.items())
    VERDICTS.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def save(by_name, path):
    """Write thinned evidence where `thawed` can read it."""
    text = json.dumps(by_name, separators=(",", ":"))
    path.write_bytes(lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME))


@cache
def _texts(path):
    return json.loads(lzma.decompress(path.read_bytes()))


def thawed(name, path=EVIDENCE):
    """A fresh copy of one case's evidence."""
    return ADAPTER.validate_json(json.dumps(_texts(path)[name]))
