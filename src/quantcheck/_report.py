"""The public Report."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from rich.console import Console, ConsoleOptions, RenderResult

from quantcheck._errors import QuantcheckError
from quantcheck._files import parse_json, read_text, write_atomically
from quantcheck._render.terminal import as_text, render
from quantcheck._schema.report import (
    FORMAT_VERSION,
    Check,
    Finding,
    Location,
    Logits,
    Results,
    Run,
    Verdict,
)


class Report:
    """What a check found. `print(report)` shows it; attributes mirror the JSON report's keys."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @property
    def verdict(self) -> Verdict:
        return self._results.verdict

    @property
    def first_divergent(self) -> Location | None:
        """The earliest defect in forward order. None also for a fault that has no module."""
        return self._results.first_divergent

    @property
    def findings(self) -> list[Finding]:
        return list(self._results.findings)

    @property
    def logits(self) -> Logits | None:
        return self._results.logits

    @property
    def checks(self) -> list[Check]:
        return list(self._results.checks)

    @property
    def run(self) -> Run:
        return self._results.run

    @property
    def exit_code(self) -> int:
        """What the command exits with."""
        codes = {"pass": 0, "warn": int(self.run.strict), "fail": 1, "inconclusive": 2}
        return codes[self.verdict]

    def assert_ok(self) -> None:
        """Raise AssertionError, with the report as its message, if the exit code is not 0."""
        __tracebackhide__ = True
        if self.exit_code:
            raise AssertionError(f"quantcheck's verdict is {self.verdict}\n\n{self}")

    def to_dict(self) -> dict[str, Any]:
        """The whole JSON report."""
        return self._results.model_dump(mode="json")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON report, which `load_report` opens."""
        text = json.dumps(self.to_dict(), indent=1, allow_nan=False)
        write_atomically(Path(path).expanduser(), text + "\n")

    def __str__(self) -> str:
        return as_text(self._results)

    def __repr__(self) -> str:
        return f"<quantcheck.Report {self.verdict}, {len(self.findings)} findings>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield render(self._results, options.max_width)


def load_report(path: str | os.PathLike[str]) -> Report:
    """Open a JSON report, written by this release or an earlier one."""
    try:
        data = parse_json(read_text(Path(path).expanduser()))
    except ValueError as error:
        raise QuantcheckError(f"{path} is not JSON: {error}.") from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise QuantcheckError(f"{path} is not a quantcheck report: it has no format_version.")
    if version > FORMAT_VERSION:
        raise QuantcheckError(
            f"{path} has format version {version}. Upgrade quantcheck to open it."
        )
    try:
        return Report(Results.model_validate(data))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise QuantcheckError(f"{path} is a damaged report: {where}: {problem['msg']}.") from None
