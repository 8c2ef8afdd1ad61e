"""Assess QUANT's run in an engine: its diagnosis, what reruns prove, and each check's tables."""

from dataclasses import replace
from typing import Any

from quantcheck._checks import registry
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.evidence import Evidence
from quantcheck._judge import reruns
from quantcheck._judge.notices import engine_notices
from quantcheck._schema.problems import Problem


def assess_run(evidence: Evidence) -> Assessment:
    diagnosis = reruns.concluded(evidence)
    if diagnosis is None:
        return Assessment()
    case = diagnosis.case
    # The gate has the last word on budgets.
    problems = [problem for problem in diagnosis.problems if not reruns.is_budget(problem)]
    problems += engine_notices(case.measured.engine)
    found = Assessment(problems, diagnosis.checks, {}, _run_keys(evidence, case), case.order)
    for conclude in registry.in_report_order("rules", "conclude"):
        found = found.followed_by(conclude(evidence, case, found))
    notes = [Problem("not-checked", note, "", severity="info") for note in case.measured.notes]
    return replace(
        found, problems=[_with_modules(case, problem) for problem in found.problems + notes]
    )


def _run_keys(evidence: Evidence, case: Case) -> dict[str, Any]:
    """Return what the engine's run adds to the report's `run`."""
    info = case.measured.engine
    keys = info.model_dump(
        include={"version", "device", "dtype", "kv_cache_dtype", "kernels", "emulated"}
    )
    loaded = info.model_dump(include={"dtype", "implementation"})
    return keys | {
        "quantized": evidence.run.quantized.model_copy(update=loaded),
        "format": str(case.narrowest),
        "not_exercised": evidence.linted.auxiliary_parts if evidence.linted else [],
    }


def _with_modules(case: Case, problem: Problem) -> Problem:
    """Return the problem with its sites named as the checkpoint names its modules."""
    modules = problem.modules or tuple(dict.fromkeys(map(case.naming.module, problem.sites)))
    return replace(problem, modules=modules)
