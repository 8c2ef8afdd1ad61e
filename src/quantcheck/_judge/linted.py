"""Lint's problems, alone or beside what an engine showed."""

from dataclasses import replace

from quantcheck._checks.evidence import Evidence
from quantcheck._judge.causes import is_same
from quantcheck._lint.records import Linted
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import Measurements
from quantcheck._schema.problems import NEWEST, OLDEST, Problem, release_name, release_of


def is_certain_crash(linted: Linted, gate: Gate) -> bool:
    """Whether lint predicts a crash for certain, and the gate does not waive it."""
    crashes = (
        problem
        for problem in linted.problems
        if problem.severity == "fail" and problem.effect == "crash"
    )
    return not all(gate.waives(crash.code, crash.modules) for crash in crashes)


def with_lint_problems(from_run: list[Problem], evidence: Evidence) -> list[Problem]:
    """Merge lint's problems with the run's.

    One fault stays one finding, and a run can refute a crash that was only likely.
    """
    linted, measured = evidence.linted, evidence.measured
    if linted is None:
        return from_run
    info = measured.engine if isinstance(measured, Measurements) else None
    is_same_release = info is not None and release_of(info.version) == linted.release
    has_loaded = evidence.capabilities.is_serving_engine and is_same_release

    def tested(problem: Problem) -> Problem:
        is_open = has_loaded and (problem.severity, problem.effect) == ("fail", "likely-crash")
        if not is_open or any(is_same(problem, other) for other in from_run):
            return problem
        message = f"{problem.message} The vLLM that ran here took it all the same."
        return replace(problem, severity="warn", message=message)

    kept = [
        tested(problem)
        for problem in linted.problems
        if all(problem.code != other.code for other in from_run)
    ]
    both = [*kept, *from_run] if info else [*from_run, *kept]
    return [
        *both,
        *(Problem("not-checked", note, "", severity="info") for note in _notes(evidence, linted)),
    ]


def _notes(evidence: Evidence, linted: Linted) -> list[str]:
    notes = [
        f"{name} did not run: {result.reason}."
        for name, result in linted.checks.items()
        if result.status == "skipped" and evidence.command != "lint"
    ]
    if not OLDEST <= linted.release <= NEWEST:
        known = " to ".join(map(release_name, (OLDEST, NEWEST)))
        asked = release_name(linted.release)
        notes.append(f"Lint knows vLLM {known}, and judged {asked} as the nearest of those.")
    return notes
