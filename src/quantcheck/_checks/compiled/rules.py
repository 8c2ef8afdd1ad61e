"""QUANT's decoding with compilation and CUDA graphs on, against the same steps in eager mode."""

from dataclasses import replace

from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.compiled.records import CompiledRuns
from quantcheck._checks.crashes import crashed, skip_reason
from quantcheck._checks.decode.records import DecodeRecord
from quantcheck._checks.decode.rules import divergence
from quantcheck._checks.evidence import Evidence
from quantcheck._schema.measurements import (
    RAN,
    CheckResult,
    Crash,
    DecodeRun,
    Measurements,
    skipped,
)
from quantcheck._schema.problems import Problem

_RUNS_EAGERLY = "It runs with --enforce-eager."


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    """Count a failure against QUANT, unless the reference fails too when it is compiled."""
    problems = failures(evidence)
    if problems and _reference_fails(evidence):
        why = (
            f"the engine is at fault, since the reference fails too. {problems[0].message} "
            "Serve with --enforce-eager, or try another release"
        )
        return Assessment(checks={"compiled": skipped(why)})
    if (result := _result(evidence, has_failed=bool(problems))) is None:
        return Assessment()
    # One cause gives one finding.
    known = {problem.code for problem in so_far.problems}
    return Assessment(
        [problem for problem in problems if problem.code not in known], {"compiled": result}
    )


def failures(evidence: Evidence) -> list[Problem]:
    """Return the problems that QUANT has only when compiled, whatever the reference does."""
    run, eager = evidence.common.of(CompiledRuns).quantized, evidence.measured
    if isinstance(run, Crash) and run.kind == "crash":
        problem = crashed(run, evidence)
        message = f"With compilation on, {problem.message}"
        fix = f"Serve with --enforce-eager, under which it ran. The log is {run.log}"
        return [replace(problem, message=message, fix=fix, blame="engine")]
    if isinstance(run, Measurements) and isinstance(eager, Measurements):
        return _against_eager(evidence, run.of(DecodeRecord).runs, eager.of(DecodeRecord).runs)
    return []


def _reference_fails(evidence: Evidence) -> bool:
    run = evidence.common.of(CompiledRuns).reference
    if isinstance(run, Crash):
        return run.kind in ("crash", "unexplained")
    if run is None or evidence.manifest is None:
        return False
    return bool(_against_eager(evidence, run.of(DecodeRecord).runs, evidence.manifest.decode))


def _against_eager(
    evidence: Evidence, compiled: list[DecodeRun], eager: list[DecodeRun]
) -> list[Problem]:
    baselines = {run.batch: run.kl for run in eager}
    floor = (evidence.manifest and evidence.manifest.kl_floor) or 0.0
    return divergence([(run, baselines.get(run.batch, [])) for run in compiled], floor)


def _result(evidence: Evidence, *, has_failed: bool) -> CheckResult | None:
    """Return the check's status, or None if the run has nothing to show for it."""
    run = evidence.common.of(CompiledRuns).quantized
    if isinstance(run, Crash):
        return RAN if has_failed else skipped(skip_reason(run, "QUANT, compiled,", _RUNS_EAGERLY))
    if not isinstance(run, Measurements):
        return run
    result = run.checks.get("compiled")
    return result if result != RAN or run.of(DecodeRecord).runs else None
