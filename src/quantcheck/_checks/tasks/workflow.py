"""Have lm-eval score both models' replies, in the command's own process."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from quantcheck._checks.evidence import Evidence
from quantcheck._checks.steps import FollowUp, ServerRun
from quantcheck._checks.tasks.records import TaskRepliesRecord, TaskScores
from quantcheck._errors import UnmeasurableError, explained
from quantcheck._recording.manifest import Manifest
from quantcheck._schema.measurements import Measurements
from quantcheck._schema.tasks import TaskReplies

if TYPE_CHECKING:
    from quantcheck._tasks.suite import TaskSuite


def follow_up(evidence: Evidence, run: FollowUp) -> Evidence:
    measured = evidence.measured
    if not (run.tasks and evidence.manifest and isinstance(measured, Measurements)):
        return evidence

    def replies() -> TaskReplies:
        if failed := measured.checks.get("tasks"):
            raise UnmeasurableError(failed.reason)
        return measured.of(TaskRepliesRecord).replies

    return evidence.having(_scores(run.tasks, evidence.manifest, replies))


def on_server(run: ServerRun) -> None:
    if (suite := run.tasks) and run.reference and not run.server.is_down:
        from quantcheck._checks.tasks.from_server import server_replies

        scores = _scores(
            suite,
            run.reference.recording.manifest,
            lambda: server_replies(run.server, suite.requests, run.on_progress),
        )
        run.server.seen.records[TaskScores.__name__] = scores


def _scores(
    suite: "TaskSuite", manifest: Manifest, replies: Callable[[], TaskReplies]
) -> TaskScores:
    from quantcheck._checks.tasks.metrics import recovery_row  # It imports SciPy.

    if why := manifest.skipped.get("tasks"):
        return TaskScores(failure=why)
    try:
        quantized, reference = suite.score(replies()), suite.score(manifest.task_replies)
        with explained("a task's metric could not be compared", UnmeasurableError):
            rows = [
                recovery_row(name, metric, score, quantized[name][metric])
                for name, metrics in reference.items()
                for metric, score in metrics.items()
            ]
    except UnmeasurableError as error:
        return TaskScores(failure=str(error))
    if empty := [name for name, metrics in reference.items() if not metrics]:
        return TaskScores(rows=rows, failure=f"lm-eval gave no score for {empty[0]}")
    return TaskScores(rows=rows)
