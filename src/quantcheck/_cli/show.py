"""show: saved reports, in the terminal or as files."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from quantcheck._errors import QuantcheckError
from quantcheck._files import require_writable


def show(
    reports: Annotated[
        list[Path], typer.Argument(metavar="REPORT.json...", help="One, or several to compare.")
    ],
    html: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write one page that works offline.")
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write it for a pull request or model card.")
    ] = None,
) -> None:
    """Show a saved report, or several side by side. It exits with 0 whatever their verdicts."""
    from quantcheck._report import load_report, side_by_side

    shown = load_report(reports[0]) if len(reports) == 1 else side_by_side(*reports)
    _require_safe({"--html": html, "--markdown": markdown}, reports)
    if html is not None:
        shown.save_html(html)
    if markdown is not None:
        shown.save_markdown(markdown)
    if html is None and markdown is None:
        Console().print(shown)


def _require_safe(outputs: dict[str, Path | None], reports: list[Path]) -> None:
    """Before anything is written, so that a refusal leaves every file as it was."""
    taken = {path.expanduser(): f"the report {path}" for path in reports}
    for flag, given in outputs.items():
        if given is None:
            continue
        path = given.expanduser()
        require_writable(path)
        for other, what in taken.items():
            both_exist = path.exists() and other.exists()
            if path.resolve() == other.resolve() or (both_exist and path.samefile(other)):
                raise QuantcheckError(f"{flag} would overwrite {what}.")
        # `show --html *.json` would take the first report for the page.
        if path.suffix.lower() == ".json":
            raise QuantcheckError(f"{flag} needs a path to write to, and {given} names a report.")
        taken[path] = f"the file that {flag} writes"
