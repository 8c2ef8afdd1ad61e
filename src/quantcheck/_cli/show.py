"""`quantcheck show`: saved reports, in the terminal or as files."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from quantcheck._cli.signature import with_options, without_unset
from quantcheck._errors import QuantcheckError
from quantcheck._options.declared import PageOutputs, outputs_of
from quantcheck._outputs import require_safe_outputs


@with_options(PageOutputs)
def show(
    reports: Annotated[
        list[Path], typer.Argument(metavar="REPORT.json...", help="One, or several to compare.")
    ],
    **keywords: Any,
) -> None:
    """Show a saved report, or several side by side. It exits with 0 whatever their verdicts."""
    from quantcheck._report.output_files import write_outputs
    from quantcheck._report.report import load_report, side_by_side

    view = load_report(reports[0]) if len(reports) == 1 else side_by_side(*reports)
    outputs = outputs_of(PageOutputs(**keywords))
    require_safe_outputs(outputs, [("the report", path) for path in reports])
    for flag, path in outputs.items():
        # `show --html *.json` would take the first report for the page.
        if Path(path).suffix.lower() == ".json":
            raise QuantcheckError(f"{flag} needs a path to write to, and {path} names a report.")
    if "--model-card" in outputs and len(reports) > 1:
        raise QuantcheckError("--model-card is of one model: give one report.")
    write_outputs(view, without_unset(keywords))
    if not outputs:
        Console().print(view)
