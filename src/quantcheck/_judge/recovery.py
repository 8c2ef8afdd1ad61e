"""Task recovery, held to `--min-recovery`, or else tested for a regression."""

from quantcheck import _thresholds as thresholds
from quantcheck._checks.logits.budget import LOSS_FIX
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Severity, Task
from quantcheck._wording import some


def recovery_problems(rows: list[Task], min_recovery: float | None) -> list[Problem]:
    """Return at most one problem of each code, which names every task that has it."""
    judged = sorted((row for row in rows if not row.at_chance), key=lambda row: row.recovery or 0.0)
    if min_recovery is None:
        return _regression(judged)
    problems, budget = [], f"--min-recovery {min_recovery:g}"
    if under := [row for row in judged if (row.recovery or 0.0) < min_recovery]:
        message = f"Recovery is below {budget}: {_described(under)}."
        problems.append(_problem("recovery-under-budget", message, LOSS_FIX, "fail", under))
    if unsure := [row for row in judged if _spans(row, min_recovery)]:
        message = (
            f"The 95% interval of recovery spans {budget}, so more items could change the verdict: "
            f"{_described(unsure)}."
        )
        problems.append(_problem("recovery-uncertain", message, "", "info", unsure))
    return problems


def _regression(judged: list[Task]) -> list[Problem]:
    warn_below, fail_below = thresholds.TASK_RECOVERY
    # Bonferroni's correction. A score that is not finite is worse for certain.
    level = thresholds.REGRESSION_SIGNIFICANCE / max(len(judged), 1)
    worse = [
        row for row in judged if (row.p_worse or 0.0) < level and (row.recovery or 0.0) < warn_below
    ]
    if not worse:
        return []
    is_grave = any((row.recovery_interval[1] or 0.0) < fail_below for row in worse)
    message = f"It scores significantly below the reference: {_described(worse)}."
    fix = f"{LOSS_FIX} To accept it, set --min-recovery."
    return [_problem("task-regression", message, fix, "fail" if is_grave else "warn", worse)]


def _spans(row: Task, value: float) -> bool:
    low, high = row.recovery_interval
    return row.recovery is not None and (low is None or high is None or low < value < high)


def _described(rows: list[Task]) -> str:
    def one(row: Task) -> str:
        if row.recovery is None:
            return f"{row.name} ({row.metric}) is not finite"
        changes = "" if row.lost is None else f", with {row.lost} lost and {row.gained} gained"
        return f"{row.name} ({row.metric}) keeps {row.recovery:.1%} on {row.items:,} items{changes}"

    return some(map(one, rows), 3, "; ")


def _problem(code: str, message: str, fix: str, severity: Severity, rows: list[Task]) -> Problem:
    evidence = {"tasks": list(dict.fromkeys(row.name for row in rows)), "value": rows[0].recovery}
    return Problem(code, message, fix, severity=severity, evidence=evidence)
