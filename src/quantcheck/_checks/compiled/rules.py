"""QUANT's decoding with compilation and CUDA graphs on, against the same steps in eager mode."""

from dataclasses import replace

from quantcheck._checks.crashes import crashed, skip_reason
from quantcheck._checks.decode.rules import divergence
from quantcheck._checks.evidence import Evidence
from quantcheck._schema.measurements import (
    RAN,
    CheckResult,
    Checks,
    Crash,
    DecodeRun,
    Measurements,
    skipped,
)
from quantcheck._schema.problems import Problem

_RUNS_EAGERLY = "It runs with --enforce-eager."


def read(evidence: Evidence) -> tuple[list[Problem], Checks]:
    """A failure counts against QUANT unless the reference, compiled, fails too."""
    run, problems = evidence.compiled, failures(evidence)
    if problems and _reference_fails(evidence):
        why = (
            f"the engine is at fault, since the reference fails too. {problems[0].message} "
            "Serve with --enforce-eager, or try another release"
        )
        return [], {"compiled": skipped(why)}
    if isinstance(run, Crash):
        result = RAN if problems else skipped(skip_reason(run, "QUANT, compiled,", _RUNS_EAGERLY))
    elif isinstance(run, CheckResult):
        result = run
    elif run and "compiled" in run.checks and (run.checks["compiled"] != RAN or run.decode):
        result = run.checks["compiled"]
    else:
        return [], {}
    return problems, {"compiled": result}


def failures(evidence: Evidence) -> list[Problem]:
    """What QUANT does wrong only when compiled, whatever the reference does."""
    run, eager = evidence.compiled, evidence.measured
    if isinstance(run, Crash) and run.kind == "crash":
        problem = crashed(run, "vllm")
        message = f"With compilation on, {problem.message}"
        fix = f"Serve with --enforce-eager, under which it ran. The log is {run.log}"
        return [replace(problem, message=message, fix=fix, blame="engine")]
    if isinstance(run, Measurements) and isinstance(eager, Measurements):
        return _against_eager(run.decode, eager.decode)
    return []


def _reference_fails(evidence: Evidence) -> bool:
    run = evidence.compiled_reference
    if isinstance(run, Crash):
        return run.kind in ("crash", "unexplained")
    return bool(run and evidence.manifest and _against_eager(run.decode, evidence.manifest.decode))


def _against_eager(compiled: list[DecodeRun], eager: list[DecodeRun]) -> list[Problem]:
    baselines = {run.batch: run.kl for run in eager}
    return divergence([(run, baselines.get(run.batch, [])) for run in compiled])
