"""The pytest plugin. Every pytest run imports this file, so all else is imported on first use."""

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from quantcheck import Report
    from quantcheck._pytest_plugin.checks import QuantCheck

_REPORTS = pytest.StashKey["list[Report]"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("quantcheck", "checking quantized language models")
    group.addoption(
        "--quantcheck-ref", metavar="REF", help="The reference for the quant_report fixture."
    )
    group.addoption(
        "--quantcheck-quant",
        metavar="QUANT",
        action="append",
        default=[],
        help="The quantized model for quant_report. Repeat it to run each test for each model.",
    )
    group.addoption(
        "--quantcheck-report-dir",
        metavar="DIR",
        help="Save each test's reports here, as JSON, HTML and Markdown.",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    candidates = list(dict.fromkeys(metafunc.config.getoption("quantcheck_quant")))
    if "_quantcheck_quant" in metafunc.fixturenames and len(candidates) > 1:
        metafunc.parametrize("_quantcheck_quant", candidates, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fail a test with an inconclusive report, whose lack of findings would pass most asserts."""
    __tracebackhide__ = True
    try:
        yield
    except pytest.skip.Exception:
        _require_conclusive(item)
        raise
    _require_conclusive(item)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    """List every report, since a test that passes prints nothing of its warnings."""
    phases = terminalreporter.stats.get("", ())
    teardowns = [phase for phase in phases if getattr(phase, "when", None) == "teardown"]
    lines = []
    for teardown in teardowns:
        properties = {str(name): value for name, value in teardown.user_properties}
        for name, summary in properties.items():
            if name.startswith("quantcheck.") and name.endswith(".summary"):
                gate = properties.get(name.removesuffix("summary") + "gate", "")
                lines.append(f"{summary}  ({teardown.nodeid})  {gate}".rstrip())
    if lines:
        terminalreporter.section("quantcheck")
        for line in lines:
            terminalreporter.line(line)


@pytest.fixture
def quant_check(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> "QuantCheck":
    """quantcheck's `compare`, `lint` and `smoke`. Each returns a report: call `assert_ok()` on it.

    Equal checks run once, engines take turns, and figures go into JUnit properties.
    """
    from quantcheck._pytest_plugin.checks import QuantCheck

    base = tmp_path_factory.getbasetemp()
    # Each xdist worker has its own folder inside the run's.
    shared = base.parent if hasattr(request.config, "workerinput") else base
    request.node.stash[_REPORTS] = []
    return QuantCheck(request.node, shared / "quantcheck", request.node.stash[_REPORTS])


@pytest.fixture
def quant_report(
    request: pytest.FixtureRequest, quant_check: "QuantCheck", _quantcheck_quant: str | None
) -> "Report":
    """The report that compares --quantcheck-quant with --quantcheck-ref."""
    from contextlib import chdir

    from quantcheck import QuantcheckError

    reference = request.config.getoption("quantcheck_ref")
    if not reference or not _quantcheck_quant:
        message = "quant_report needs --quantcheck-ref=REF and --quantcheck-quant=QUANT."
        pytest.fail(message, pytrace=False)
    try:
        with chdir(request.config.invocation_params.dir):
            return quant_check.compare(reference, _quantcheck_quant)
    except QuantcheckError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


@pytest.fixture
def _quantcheck_quant(request: pytest.FixtureRequest) -> str | None:
    given = request.config.getoption("quantcheck_quant")
    return getattr(request, "param", given[0] if given else None)


def _require_conclusive(item: pytest.Item) -> None:
    for report in item.stash.get(_REPORTS, []):
        if report.verdict == "inconclusive":
            message = f"quantcheck's verdict is inconclusive, which is not a pass\n\n{report}"
            raise pytest.fail.Exception(message, pytrace=False) from None
