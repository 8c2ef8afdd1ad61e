"""show: saved reports, in the terminal or as files."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from quantcheck._errors import QuantcheckError
from quantcheck._outputs import require_safe_outputs


def show(
    reports: Annotated[
        list[Path], typer.Argument(metavar="REPORT.json...", help="One, or several to compare.")
    ],
    html: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write one page that works offline.")
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write it for a pull request.")
    ] = None,
    model_card: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write a short section to publish.")
    ] = None,
) -> None:
    """Show a saved report, or several side by side. It exits with 0 whatever their verdicts."""
    from quantcheck._report import Report, load_report, side_by_side

    shown = load_report(reports[0]) if len(reports) == 1 else side_by_side(*reports)
    outputs = {"--html": html, "--markdown": markdown, "--model-card": model_card}
    require_safe_outputs(outputs, [("the report", it) for it in reports])
    for flag, path in outputs.items():
        # `show --html *.json` would take the first report for the page.
        if path is not None and path.suffix.lower() == ".json":
            raise QuantcheckError(f"{flag} needs a path to write to, and {path} names a report.")
    if model_card is not None:
        if not isinstance(shown, Report):
            raise QuantcheckError("--model-card is of one model: give one report.")
        shown.save_model_card(model_card)
    if html is not None:
        shown.save_html(html)
    if markdown is not None:
        shown.save_markdown(markdown)
    if not any(outputs.values()):
        Console().print(shown)
