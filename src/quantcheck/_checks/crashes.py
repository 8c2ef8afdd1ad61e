"""Findings about the engine that ran the model."""

from dataclasses import replace

from quantcheck._checks.evidence import Evidence
from quantcheck._options.flags import EngineFlags
from quantcheck._options.roles import is_placement
from quantcheck._options.unchecked import inert
from quantcheck._schema.measurements import (
    Crash,
    Measurements,
)
from quantcheck._schema.problems import Problem

VERIFIED = " A rerun that way confirmed it."
_UNKNOWN_CRASH = "Read the traceback, and report it to vLLM if the reference runs."


def is_shown_to_be_its_own(evidence: Evidence, crash: Crash) -> bool:
    """Whether the checkpoint caused a crash: the error says so, or lint foretold one."""
    foretold = any(problem.effect != "misload" for problem in _lint_failures(evidence))
    return crash.kind == "crash" or (crash.kind == "unexplained" and foretold)


def why_nothing_ran(evidence: Evidence, crash: Crash) -> str:
    """The reason for the checks that QUANT's crash left without a result."""
    if is_shown_to_be_its_own(evidence, crash):
        return "the engine crashed"
    without = f"It runs without {extras(evidence.flags)}." if _ran_without_flags(evidence) else None
    return skip_reason(crash, "QUANT", without)


def crash_problems(evidence: Evidence, crash: Crash) -> list[Problem]:
    """The crash stays a finding of its own, so that waiving lint's does not hide it."""
    if not is_shown_to_be_its_own(evidence, crash):
        return []
    problem = crashed(crash, evidence)
    if _ran_without_flags(evidence):
        fix, facts = f"Serve without {extras(evidence.flags)}.{VERIFIED}", {"verified": True}
        return [replace(problem, fix=fix, blame="flags", evidence=problem.evidence | facts)]
    failures = _lint_failures(evidence)
    suspects = [it for it in failures if it.effect != "misload"] or [
        it for it in failures if it.sites
    ]
    if not suspects:
        return [problem]
    cause = suspects[0]
    place = f" at {cause.modules[0]}" if cause.modules else ""
    message = f"{problem.message} Lint explains it as {cause.code}{place}: {cause.message}"
    known = problem.evidence | {"lint": [it.code for it in suspects]}
    return [
        replace(problem, message=message, fix=f"{cause.fix} The log is {crash.log}", evidence=known)
    ]


def extras(flags: EngineFlags) -> str:
    """The flags that a rerun can do without."""
    suspects = EngineFlags(
        quantization=flags.quantization,
        extra=flags.without(inert(flags)).extra,
        environment=tuple(pair for pair in flags.environment if not is_placement(pair[0])),
    )
    return " ".join(suspects.shown())


def without_extras(flags: EngineFlags) -> EngineFlags:
    placement = flags.for_reference().environment
    return replace(flags.only(inert(flags)), quantization=None, environment=placement)


def _lint_failures(evidence: Evidence) -> list[Problem]:
    return [it for it in evidence.linted.problems if it.blamed] if evidence.linted else []


def _ran_without_flags(evidence: Evidence) -> bool:
    return any(_is_whole(run) for _, run in evidence.reruns)


def _is_whole(run: Measurements | Crash) -> bool:
    """A pass that was skipped may be the one that crashed."""
    return isinstance(run, Measurements) and all(
        it.status != "skipped" for it in run.checks.values()
    )


def crashed(crash: Crash, evidence: Evidence) -> Problem:
    return Problem(
        "engine-crash",
        f"{evidence.capabilities.title} crashed while {crash.stage}: {crash.error}",
        f"{crash.advice or _UNKNOWN_CRASH} The log is {crash.log}",
        evidence=crash.model_dump(exclude={"kind", "advice"}),
    )


def skip_reason(crash: Crash, model: str, workaround: str | None = None) -> str:
    """Why checks were skipped, where nothing shows that the checkpoint ended its engine."""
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
