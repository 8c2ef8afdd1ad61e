"""The judge. It reads no file and starts nothing, so the same evidence gives the same report."""

from typing import Any

from quantcheck._checks import crashes as engine
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.evidence import Evidence
from quantcheck._judge import check_results as checks
from quantcheck._judge import findings, linted
from quantcheck._judge.gate import under_gate
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import Crash
from quantcheck._schema.problems import release_name
from quantcheck._schema.report import Results, Run


def judge(evidence: Evidence, gate: Gate) -> Results:
    """Detect, link causes, then hold to the budgets, waive, and give the verdict."""
    assessed = _read(evidence)
    run = _described(evidence).model_copy(update=assessed.run)
    problems = [
        *evidence.problems,
        *linted.beside(assessed.problems, evidence),
        *engine.placement_notices(run.reference),
    ]
    found = findings.linked(problems)
    results = Results(
        command=evidence.command,
        verdict="inconclusive",
        findings=found,
        first_divergent=findings.first_divergent(problems, found, assessed.order),
        checks=checks.every_check(evidence, assessed.checks),
        parallel=evidence.linted.parallel if evidence.linted else [],
        run=run,
        **assessed.tables,
    )
    return under_gate(results, gate, evidence.baseline)


def _read(evidence: Evidence) -> Assessment:
    if isinstance(evidence.measured, Crash):
        return Assessment(engine.crash_problems(evidence, evidence.measured))
    if not (evidence.measured or evidence.served):
        return Assessment()
    # Here, so that lint does not wait for NumPy and SciPy.
    from quantcheck._checks.serving import rules as served
    from quantcheck._judge import measured

    return served.read(evidence, evidence.served) if evidence.served else measured.read(evidence)


def _described(evidence: Evidence) -> Run:
    known: dict[str, Any] = {}
    if found := evidence.linted:
        known["vllm_version"] = release_name(found.release)
        known["not_exercised"] = found.side_parts
        known["format"] = str(found.inventory.scheme or "unquantized")
    if evidence.manifest and evidence.run.reference:
        info = evidence.manifest.engine
        loaded = info.model_dump(include={"dtype", "implementation", "device"})
        loaded["engine"] = f"{info.name} {info.version}"
        known["reference"] = evidence.run.reference.model_copy(update=loaded)
    return evidence.run.model_copy(update=known)
