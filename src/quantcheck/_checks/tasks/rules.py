"""The report's `tasks`. The gate holds them to `--min-recovery`, or tests for a regression."""

from quantcheck._checks.assessment import Assessment
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.tasks.records import TaskScores
from quantcheck._schema.measurements import RAN, skipped
from quantcheck._wording import some


def assess_files(evidence: Evidence, so_far: Assessment) -> Assessment:
    """Give the rows, whether an engine or a server replied."""
    scores = (evidence.served or evidence.common).of(TaskScores)
    if not (scores.rows or scores.failure):
        return Assessment()
    judged = {row.name for row in scores.rows if not row.at_chance}
    status = skipped(scores.failure) if scores.failure else RAN
    if guessed := dict.fromkeys(row.name for row in scores.rows if row.name not in judged):
        status = skipped(
            f"the reference is no better than chance on {some(guessed)}, so no loss could show. "
            "Choose a task that it can do, or more items"
        )
    return Assessment(checks={"tasks": status}, tables={"tasks": scores.rows})
