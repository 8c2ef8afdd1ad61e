"""Findings and skip reasons for an engine that crashed."""

from dataclasses import replace

from quantcheck._checks.evidence import Evidence
from quantcheck._options.flags import EngineFlags
from quantcheck._options.roles import is_placement
from quantcheck._options.unchecked import inert_flags
from quantcheck._schema.measurements import Crash, Measurements
from quantcheck._schema.problems import Problem

VERIFIED = " A rerun that way confirmed it."
_UNKNOWN_CRASH = "Read the traceback, and report it to vLLM if the reference runs."


def is_caused_by_checkpoint(evidence: Evidence, crash: Crash) -> bool:
    """Whether the checkpoint caused a crash: the error says so, or lint predicted one."""
    is_predicted = any(problem.effect != "misload" for problem in _lint_failures(evidence))
    return crash.kind == "crash" or (crash.kind == "unexplained" and is_predicted)


def why_nothing_ran(evidence: Evidence, crash: Crash) -> str:
    """The reason for the checks that QUANT's crash left without a result."""
    if is_caused_by_checkpoint(evidence, crash):
        return "the engine crashed"
    without = (
        f"It runs without {suspect_flags(evidence.flags)}."
        if _ran_without_flags(evidence)
        else None
    )
    return skip_reason(crash, "QUANT", without)


def crash_problems(evidence: Evidence, crash: Crash) -> list[Problem]:
    """Return the finding for QUANT's crash, with lint's explanation if it has one.

    The crash stays a finding of its own, so that waiving lint's does not hide it.
    """
    if not is_caused_by_checkpoint(evidence, crash):
        return []
    problem = crashed(crash, evidence)
    if _ran_without_flags(evidence):
        fix, facts = f"Serve without {suspect_flags(evidence.flags)}.{VERIFIED}", {"verified": True}
        return [replace(problem, fix=fix, blame="flags", evidence=problem.evidence | facts)]
    failures = _lint_failures(evidence)
    suspects = [failure for failure in failures if failure.effect != "misload"] or [
        failure for failure in failures if failure.sites
    ]
    if not suspects:
        return [problem]
    cause = suspects[0]
    place = f" at {cause.modules[0]}" if cause.modules else ""
    message = f"{problem.message} Lint explains it as {cause.code}{place}: {cause.message}"
    known = problem.evidence | {"lint": [suspect.code for suspect in suspects]}
    return [
        replace(problem, message=message, fix=f"{cause.fix} The log is {crash.log}", evidence=known)
    ]


def suspect_flags(flags: EngineFlags) -> str:
    """Return the flags that a rerun can do without, as the user would type them."""
    suspects = EngineFlags(
        quantization=flags.quantization,
        extra=flags.without(inert_flags(flags)).extra,
        environment=tuple(pair for pair in flags.environment if not is_placement(pair[0])),
    )
    return " ".join(suspects.shown())


def without_suspect_flags(flags: EngineFlags) -> EngineFlags:
    """Return the flags for a rerun: no --quantization, extra flags or pasted variables.

    Inert flags and device placement are kept.
    """
    placement = flags.for_reference().environment
    return replace(flags.only(inert_flags(flags)), quantization=None, environment=placement)


def _lint_failures(evidence: Evidence) -> list[Problem]:
    return (
        [problem for problem in evidence.linted.problems if problem.blamed]
        if evidence.linted
        else []
    )


def _ran_without_flags(evidence: Evidence) -> bool:
    return any(_is_complete(run) for _, run in evidence.reruns)


def _is_complete(run: Measurements | Crash) -> bool:
    """Whether a run finished with no check skipped. A skipped one may be the one that crashed."""
    return isinstance(run, Measurements) and all(
        result.status != "skipped" for result in run.checks.values()
    )


def crashed(crash: Crash, evidence: Evidence) -> Problem:
    """Return the `engine-crash` problem for a crash."""
    return Problem(
        "engine-crash",
        f"{evidence.capabilities.title} crashed while {crash.stage}: {crash.error}",
        f"{crash.advice or _UNKNOWN_CRASH} The log is {crash.log}",
        evidence=crash.model_dump(exclude={"kind", "advice"}),
    )


def skip_reason(crash: Crash, model: str, workaround: str | None = None) -> str:
    """Return why checks were skipped, for a crash that is not shown to be the checkpoint's."""
    if crash.kind == "unmeasurable":
        return f"{model} could not be measured: {crash.error}"
    what = {
        "unexplained": "crashed",
        "out-of-memory": "ran out of memory",
        "no-kernel": "has no kernel or emulation on this hardware",
        "hang": "hung",
        "machine": "was stopped by this machine",
    }[crash.kind]
    doubt = "Nothing shows that the checkpoint is the cause." if what == "crashed" else None
    remedy = "".join(f" {sentence}" for sentence in (doubt, workaround, crash.advice) if sentence)
    return f"{model} {what} while {crash.stage} ({crash.error}).{remedy} The log is {crash.log}"
