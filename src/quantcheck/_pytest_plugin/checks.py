"""What the `quant_check` fixture gives a test."""

import os
from pathlib import Path
from typing import Any

import pytest

import quantcheck
from quantcheck import QuantcheckError, Report
from quantcheck._engines.openai import is_url
from quantcheck._engines.registry import AUTO, default_engine, fallback_engine
from quantcheck._options.policy import Policy, load_policy
from quantcheck._pytest_plugin import publishing
from quantcheck._pytest_plugin.once import run_once
from quantcheck._report.output_files import write_outputs
from quantcheck._report.text import printable
from quantcheck._runner.preflight.policy import found_policy, require_no_code

Source = str | os.PathLike[str]


class QuantCheck:
    """The `quant_check` fixture. Each method takes the arguments of `quantcheck.<its name>`."""

    def __init__(self, item: pytest.Item, shared: Path, reports: list[Report]) -> None:
        self._item, self._shared, self._reports = item, shared, reports

    def compare(self, reference: Source, quantized: Source, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._check("compare", [reference, quantized], options)

    def lint(self, quantized: Source, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._check("lint", [quantized], options)

    def smoke(self, quantized: Source, **options: Any) -> Report:
        __tracebackhide__ = True
        return self._check("smoke", [quantized], options)

    def __repr__(self) -> str:
        return "<quant_check>"

    def _check(self, command: str, models: list[Source], options: dict[str, Any]) -> Report:
        __tracebackhide__ = True
        try:
            return self._run(command, models, options)
        except QuantcheckError as error:
            # A new error has none of our frames.
            raise QuantcheckError(printable(str(error))) from None

    def _run(self, command: str, models: list[Source], options: dict[str, Any]) -> Report:
        __tracebackhide__ = True
        named = [*models, options.get("reference")]
        if config := options.get("config"):
            policy = load_policy(config)
        else:
            policy = _projects_policy(self._item, named)
            # The check below takes it for one that was named.
            require_no_code(policy, options.get("trust_remote_code"), "config=")
            options["config"] = policy.name or os.devnull
        number = len(self._reports) + 1
        baseline = options.get("baseline") or policy.values.get("baseline")
        files = publishing.report_files(self._item, number, baseline)
        check = getattr(quantcheck, command)
        options.setdefault("progress", self._item.config.getoption("capture") == "no")
        if command == "lint" or is_url(os.fspath(models[-1])):
            report: Report = check(*models, **options)
        else:
            options["engine"] = _engine(options.get("engine") or policy.values.get("engine"))
            report = run_once(check, models, options, policy, self._shared)
        self._reports.append(report)
        self._item.user_properties += publishing.properties(report, number)
        write_outputs(report, files)
        return report


def _projects_policy(item: pytest.Item, models: list[Source | None]) -> Policy:
    """The project's policy, wherever a test has changed directory to."""
    # pytest takes the folder in `--quantcheck-quant FOLDER` for a test path when it chooses its
    # rootdir, which may then lie above the project, or beside it.
    root = item.config.rootpath
    if item.path.is_relative_to(root) and (found := found_policy(root, models, "config=")).path:
        return found
    return found_policy(item.config.invocation_params.dir, models, "config=")


def _engine(wanted: str | None) -> str:
    """The engine for a test. `auto` never falls back, or the test would pass with a warning."""
    default = default_engine()
    if wanted not in (None, AUTO, default.name):
        return wanted
    if not default.is_installed:
        raise QuantcheckError(
            f"{default.capabilities.title} is not installed. Install it, or pass "
            f"engine={fallback_engine().name!r} to check without its loader and kernels."
        )
    return default.name
