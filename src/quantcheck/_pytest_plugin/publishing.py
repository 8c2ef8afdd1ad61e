"""A test's reports, as JUnit properties and as files."""

import os
import re
import zlib
from pathlib import Path

import pytest

from quantcheck import Report
from quantcheck._errors import trying_to
from quantcheck._outputs import require_safe_outputs
from quantcheck._report.gate import gate_parts
from quantcheck._report.text import number, printable

_SUFFIXES = {"json": ".json", "html": ".html", "markdown": ".md"}
_FIGURES = (
    "tokens",
    "kl_mean",
    "kl_p99",
    "top1_agreement",
    "perplexity_reference",
    "perplexity_quantized",
)
_LONGEST_NAME = 150


def properties(report: Report, ordinal: int) -> list[tuple[str, object]]:
    """A report's JUnit properties. A test's second report is under `quantcheck.2.`, and so on."""
    run, place = report.run, report.first_divergent
    serious = (
        finding.code
        for finding in report.findings
        if finding.severity != "info" and not finding.allowed
    )
    codes = " ".join(dict.fromkeys(serious))
    kl = f"KL {number(report.logits.kl_mean)}" if report.logits else None
    gate = [f"{label}: {text}" for label, text in gate_parts(run).items()]
    values = {
        "verdict": report.verdict,
        "reference": run.reference and run.reference.source,
        "quantized": run.quantized.source,
        "engine": run.engine,
        "policy": run.policy,
        "gate": " · ".join(gate) or None,
        "first_divergent": place and place.module,
        "findings": codes or None,
        **{name: getattr(report.logits, name, None) for name in _FIGURES},
        "summary": "  ".join(filter(None, (report.verdict, run.quantized.source, kl, codes))),
    }
    prefix = "quantcheck" if ordinal == 1 else f"quantcheck.{ordinal}"
    return [
        (f"{prefix}.{name}", printable(value) if isinstance(value, str) else value)
        for name, value in values.items()
        if value is not None
    ]


def report_files(
    item: pytest.Item, ordinal: int, baseline: str | os.PathLike[str] | None
) -> dict[str, Path]:
    """Where --quantcheck-report-dir puts a report, checked before any engine starts."""
    given = item.config.getoption("quantcheck_report_dir")
    if not given:
        return {}
    folder = item.config.invocation_params.dir / os.path.expanduser(given)
    with trying_to("make the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
    stem = _file_name(item.nodeid) + ("" if ordinal == 1 else f".{ordinal}")
    files = {name: folder / f"{stem}{suffix}" for name, suffix in _SUFFIXES.items()}
    require_safe_outputs({"--quantcheck-report-dir": files["json"]}, [("the baseline", baseline)])
    return files


def _file_name(nodeid: str) -> str:
    """A test's file stem: `a/test_b.py::test_c` is `a-test_b-test_c`. Others get a checksum."""
    name = "-".join(re.findall(r"\w+", nodeid.replace(".py::", "::"), re.ASCII))
    if len(name) <= _LONGEST_NAME and re.fullmatch(r"[\w/]+\.py(::\w+)+", nodeid, re.ASCII):
        return name
    return f"{name[-_LONGEST_NAME:]}-{zlib.crc32(nodeid.encode(errors='replace')):08x}"
