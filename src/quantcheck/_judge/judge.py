"""The judge. It reads no file and starts nothing, so the same evidence gives the same report."""

from functools import reduce
from typing import Any

from quantcheck._checks import registry
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.crashes import crash_problems
from quantcheck._checks.evidence import Evidence
from quantcheck._judge import findings
from quantcheck._judge.check_results import every_check
from quantcheck._judge.gate import under_gate
from quantcheck._judge.linted import with_lint_problems
from quantcheck._judge.notices import placement_notices
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import Crash
from quantcheck._schema.problems import release_name
from quantcheck._schema.report import Results, Run


def judge(evidence: Evidence, gate: Gate) -> Results:
    """Detect, link causes, then hold to the budgets, waive, and give the verdict."""
    assessed = _assess(evidence)
    for assess_files in registry.in_report_order("rules", "assess_files"):
        assessed = assessed.followed_by(assess_files(evidence, assessed))
    run = _described(evidence).model_copy(update=assessed.run)
    problems = [
        *evidence.problems,
        *with_lint_problems(assessed.problems, evidence),
        *placement_notices(run.reference),
    ]
    found = findings.linked(problems)
    results = Results(
        command=evidence.command,
        verdict="inconclusive",
        findings=found,
        first_divergent=findings.first_divergent(problems, found, assessed.order),
        checks=every_check(evidence, assessed.checks),
        parallel=evidence.linted.parallel if evidence.linted else [],
        run=run,
        **assessed.tables,
    )
    return under_gate(results, gate, evidence.baseline)


def _described(evidence: Evidence) -> Run:
    """Return the report's `run`, with what lint and the recording add to it."""
    known: dict[str, Any] = {}
    if linted := evidence.linted:
        known["vllm_version"] = release_name(linted.release)
        known["not_exercised"] = linted.auxiliary_parts
        known["format"] = str(linted.inventory.scheme or "unquantized")
    if evidence.manifest and evidence.run.reference:
        info = evidence.manifest.engine
        loaded = info.model_dump(include={"dtype", "implementation", "device"})
        loaded["engine"] = f"{info.name} {info.version}"
        known["reference"] = evidence.run.reference.model_copy(update=loaded)
    return evidence.run.model_copy(update=known)


def _assess(evidence: Evidence) -> Assessment:
    if isinstance(evidence.measured, Crash):
        return Assessment(crash_problems(evidence, evidence.measured))
    if evidence.served:
        found = (assess(evidence) for assess in registry.in_report_order("rules", "assess_server"))
        return reduce(Assessment.followed_by, found)
    if not evidence.measured:
        return Assessment()
    # Imported here, so that lint does not wait for NumPy and SciPy.
    from quantcheck._judge.measured import assess_run

    return assess_run(evidence)
