"""The report for one prompt of `explore`."""

from quantcheck._checks.case import Case
from quantcheck._checks.generation.rules import generations
from quantcheck._checks.layers.tables import traces
from quantcheck._checks.logits.tables import prompts, tokens
from quantcheck._lint.records import NO_FILES
from quantcheck._options.flags import EngineFlags
from quantcheck._recording.manifest import Manifest
from quantcheck._schema import report
from quantcheck._schema.measurements import Measurements


def single_prompt_results(
    measured: Measurements, manifest: Manifest, run: report.Run
) -> report.Results:
    """Return one prompt's tables, for display. No rule runs, so the verdict is inconclusive."""
    case = Case(measured, NO_FILES, EngineFlags(), manifest.prompts, manifest)
    return report.Results(
        command="explore",
        verdict="inconclusive",
        run=run,
        prompts=prompts(case),
        tokens=tokens(case),
        traces=traces(case),
        generations=generations(case),
    )
