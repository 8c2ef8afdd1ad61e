"""A report under a gate: budgets, waivers and the verdict. It needs nothing but the report."""

from contextlib import suppress
from typing import Any

from quantcheck._checks.logits.budget import narrowest_bits
from quantcheck._checks.registry import CODES, ENGINE_CHECKS
from quantcheck._judge import budgets, findings
from quantcheck._judge.advice import advised
from quantcheck._judge.causes import cause_of
from quantcheck._options.declared import Budgets
from quantcheck._options.gate import Gate
from quantcheck._options.option import flag, options_of, spelled, stated
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Check, Finding, Results, Run, Verdict

_SEVERITY_ORDER = ("fail", "warn", "info")
_BUDGET_CODES = {name for name, code in CODES.items() if code.shows_in == "budget"}
# It is listed only when it is skipped, and has no waiver.
_BUDGETS_CHECK = "budgets"
_VALUED_FLAGS = {flag(name): name for name in (*options_of(Budgets), "allow")}


def under_gate(results: Results, gate: Gate, baseline: Results | None) -> Results:
    """If the gate names a baseline and none is given, what the report says of that stands."""
    stale = _BUDGET_CODES - ({"kl-regression"} if gate.baseline and not baseline else set())
    found = [*results.findings, *_budget_findings(results, gate, baseline)]
    kept = [n for n, it in enumerate(found) if n >= len(results.findings) or it.code not in stale]
    kept.sort(key=lambda n: _SEVERITY_ORDER.index(found[n].severity))
    moved: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
    found = [
        it.model_copy(
            update={
                "caused_by": moved.get(it.caused_by),
                "allowed": _is_allowed(it, found, gate),
            }
        )
        for it in (found[n] for n in kept)
    ]
    checks = [
        it.model_copy(update={"allowed": _is_waived(it, results, gate)})
        for it in results.checks
        if it.name != _BUDGETS_CHECK
    ]
    if _verdict(found, checks) in ("pass", "warn"):
        checks += _unjudged_budgets(results, gate)
    judged = {"findings": found, "checks": checks, "run": _with_gate(results.run, gate)}
    return advised(results.model_copy(update=judged | {"verdict": _verdict(found, checks)}), gate)


def stored_gate(run: Run) -> dict[str, Any]:
    """As `Gate.values` gives it. A report that has no `gate` has the same in its command."""
    if run.gate is not None:
        return run.gate
    values: dict[str, Any] = {"max_kl": run.max_kl}
    words = _split(run.command)[0]
    for name in filter(words.__contains__, options_of(Budgets)):
        values[name] = word = words[name]
        with suppress(ValueError):
            values[name] = word if name == "baseline" else float(word)
    values |= {"strict": run.strict or None, "allow": run.allow or None}
    return {name: value for name, value in values.items() if value is not None}


def _budget_findings(results: Results, gate: Gate, baseline: Results | None) -> list[Finding]:
    broken = []
    if results.logits:
        bits = narrowest_bits(results.run.format, results.run.kv_cache_dtype)
        broken = budgets.budget_problems(results.logits, gate, bits)
    if baseline is not None and results.prompts:
        # Here, so that lint does not wait for NumPy and SciPy.
        from quantcheck._judge.baseline import regression_problems

        broken += regression_problems(baseline, results)
    defects = {
        Problem(
            it.code,
            "",
            "",
            blame="unknown" if findings.blame_of(it) else None,
            loss_share=it.loss_share,
        ): index
        for index, it in enumerate(results.findings)
        if it.loss_share is not None and it.code in CODES
    }

    def finding(problem: Problem) -> Finding:
        edge = cause_of(problem, list(defects))
        if edge is None:
            return findings.finding_of(problem)
        return findings.under(problem, results.findings[defects[edge.cause]], defects[edge.cause])

    return list(map(finding, broken))


def _unjudged_budgets(results: Results, gate: Gate) -> list[Check]:
    """A budget with no figure has not been met, even if the check that gives one is waived."""
    if results.logits or not (unjudged := stated(gate, Budgets)):
        return []
    reason = f"no token was scored, so nothing was held to {', '.join(map(flag, unjudged))}"
    return [Check(name=_BUDGETS_CHECK, status="skipped", reason=reason)]


def _is_allowed(finding: Finding, found: list[Finding], gate: Gate) -> bool:
    """A code and the wider one that is given under it are one fault, and either's waiver holds."""
    names = [finding.code, CODES[finding.code].part_of if finding.code in CODES else None]
    if finding.caused_by in range(len(found)):
        cause = found[finding.caused_by or 0].code
        names += [cause] * (cause in CODES and CODES[cause].part_of == finding.code)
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
    of_engine = {it.status for it in checks if it.name in ENGINE_CHECKS} - {"not-applicable"}
    is_empty = "ran" not in (of_engine or {it.status for it in checks})
    if is_empty or any(check.status == "skipped" and not check.allowed for check in checks):
        return "inconclusive"
    return "warn" if "warn" in severities else "pass"


def _with_gate(run: Run, gate: Gate) -> Run:
    _, own, for_engine = _split(run.command)
    command = [*own, *spelled(gate.values()), *for_engine] if own else []
    older = {"strict": gate.strict, "max_kl": gate.max_kl, "allow": list(gate.allow)}
    return run.model_copy(update=older | {"gate": gate.values(), "command": command})


def _split(command: list[str]) -> tuple[dict[str, str], list[str], list[str]]:
    """The gate's values, the command's other words, and `--` with what follows it."""
    end = command.index("--") if "--" in command else len(command)
    values, own, words = {}, [], iter(command[:end])
    for word in words:
        if word in _VALUED_FLAGS:
            values[_VALUED_FLAGS[word]] = next(words, "")
        elif word != "--strict":
            own.append(word)
    return values, own, command[end:]
