"""A report under a gate: budgets, waivers and the verdict. It needs nothing but the report."""

from contextlib import suppress
from typing import Any

from quantcheck._checks.logits.budget import narrowest_bits
from quantcheck._checks.registry import CODES, ENGINE_CHECKS
from quantcheck._judge import budgets, findings
from quantcheck._judge.advice import advised
from quantcheck._judge.causes import cause_of
from quantcheck._judge.recovery import recovery_problems
from quantcheck._options.declared import Budgets
from quantcheck._options.gate import Gate
from quantcheck._options.option import explicit_options, flag, options_argv, options_of
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Check, Finding, Results, Run, Verdict

_SEVERITY_ORDER = ("fail", "warn", "info")
_BUDGET_CODES = {name for name, code in CODES.items() if code.shows_in == "budget"}
# It is listed only when it is skipped, and has no waiver.
_BUDGETS_CHECK = "budgets"
_VALUED_FLAGS = {flag(name): name for name in (*options_of(Budgets), "allow")}


def under_gate(results: Results, gate: Gate, baseline: Results | None) -> Results:
    """Apply a gate's budgets and waivers to a report, and give the verdict.

    If the gate names a baseline and none is given, what the report says of that stands.
    """
    stale = _BUDGET_CODES - ({"kl-regression"} if gate.baseline and not baseline else set())
    found = [*results.findings, *_budget_findings(results, gate, baseline)]
    kept = [
        index
        for index, finding in enumerate(found)
        if index >= len(results.findings) or finding.code not in stale
    ]
    kept.sort(key=lambda index: _SEVERITY_ORDER.index(found[index].severity))
    moved: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
    found = [
        finding.model_copy(
            update={
                "caused_by": moved.get(finding.caused_by),
                "allowed": _is_allowed(finding, found, gate),
            }
        )
        for finding in (found[index] for index in kept)
    ]
    checks = [
        check.model_copy(update={"allowed": _is_waived(check, results, gate)})
        for check in results.checks
        if check.name != _BUDGETS_CHECK
    ]
    if _verdict(found, checks) in ("pass", "warn"):
        checks += _unjudged_budgets(results, gate)
    judged = {"findings": found, "checks": checks, "run": _with_gate(results.run, gate)}
    return advised(results.model_copy(update=judged | {"verdict": _verdict(found, checks)}), gate)


def stored_gate(run: Run) -> dict[str, Any]:
    """Return a report's gate, as `Gate.values` does. Without `run.gate`, read `run.command`."""
    if run.gate is not None:
        return run.gate
    values: dict[str, Any] = {"max_kl": run.max_kl}
    given = _split(run.command)[0]
    for name in filter(given.__contains__, options_of(Budgets)):
        values[name] = text = given[name]
        with suppress(ValueError):
            values[name] = text if name == "baseline" else float(text)
    values |= {"strict": run.strict or None, "allow": run.allow or None}
    return {name: value for name, value in values.items() if value is not None}


def _budget_findings(results: Results, gate: Gate, baseline: Results | None) -> list[Finding]:
    broken = []
    if results.logits:
        bits = narrowest_bits(results.run.format, results.run.kv_cache_dtype)
        broken = budgets.budget_problems(results.logits, gate, bits)
    broken += recovery_problems(results.tasks, gate.min_recovery)
    if baseline is not None and results.prompts:
        # Here, so that lint does not wait for NumPy and SciPy.
        from quantcheck._judge.baseline import regression_problems

        broken += regression_problems(baseline, results)
    defects = {
        Problem(
            finding.code,
            "",
            "",
            blame="unknown" if findings.blame_of(finding) else None,
            loss_share=finding.loss_share,
        ): index
        for index, finding in enumerate(results.findings)
        if finding.loss_share is not None and finding.code in CODES
    }

    def finding(problem: Problem) -> Finding:
        edge = None if problem.severity == "info" else cause_of(problem, list(defects))
        if edge is None:
            return findings.finding_of(problem)
        return findings.under(problem, results.findings[defects[edge.cause]], defects[edge.cause])

    return list(map(finding, broken))


def _unjudged_budgets(results: Results, gate: Gate) -> list[Check]:
    """Return a skipped check if budgets were set, and what they judge was not scored.

    A budget with no figure has not been met, even if the check that gives one is waived.
    """
    has_tasks = any(not row.at_chance for row in results.tasks)
    unjudged = [
        name
        for name in explicit_options(gate, Budgets)
        if not (has_tasks if name == "min_recovery" else results.logits)
    ]
    if not unjudged:
        return []
    what = "task" if results.logits else "token"
    reason = f"no {what} was scored, so nothing was held to {', '.join(map(flag, unjudged))}"
    return [Check(name=_BUDGETS_CHECK, status="skipped", reason=reason)]


def _is_allowed(finding: Finding, found: list[Finding], gate: Gate) -> bool:
    """Whether the gate waives a finding.

    A code and the wider one that is given under it are one fault, and either's waiver holds.
    """
    code = CODES.get(finding.code)
    names = [finding.code, *((code.part_of, *code.formerly) if code else ())]
    if finding.caused_by in range(len(found)):
        cause = found[finding.caused_by or 0].code
        if cause in CODES and CODES[cause].part_of == finding.code:
            names.append(cause)
    return any(name and gate.waives(name, findings.modules_named(finding)) for name in names)


def _is_waived(check: Check, results: Results, gate: Gate) -> bool:
    parts = results.coverage.uncovered if results.coverage and check.name == "coverage" else []
    modules = [module for part in parts for module in part.modules]
    return check.status == "skipped" and gate.waives(check.name, modules)


def _verdict(found: list[Finding], checks: list[Check]) -> Verdict:
    severities = {finding.severity for finding in found if not finding.allowed}
    if "fail" in severities:
        return "fail"
    # No waiver passes a run that measured nothing.
    of_engine = {check.status for check in checks if check.name in ENGINE_CHECKS} - {
        "not-applicable"
    }
    is_empty = "ran" not in (of_engine or {check.status for check in checks})
    if is_empty or any(check.status == "skipped" and not check.allowed for check in checks):
        return "inconclusive"
    return "warn" if "warn" in severities else "pass"


def _with_gate(run: Run, gate: Gate) -> Run:
    """Return `run` with this gate recorded in its keys and in its command."""
    _, own, for_engine = _split(run.command)
    command = [*own, *options_argv(gate.values()), *for_engine] if own else []
    older = {"strict": gate.strict, "max_kl": gate.max_kl, "allow": list(gate.allow)}
    return run.model_copy(update=older | {"gate": gate.values(), "command": command})


def _split(command: list[str]) -> tuple[dict[str, str], list[str], list[str]]:
    """Split a command into the gate's values, its other arguments, and `--` with the rest."""
    end = command.index("--") if "--" in command else len(command)
    values, own, argv = {}, [], iter(command[:end])
    for arg in argv:
        if arg in _VALUED_FLAGS:
            values[_VALUED_FLAGS[arg]] = next(argv, "")
        elif arg != "--strict":
            own.append(arg)
    return values, own, command[end:]
