"""A saved report under another gate."""

from typing import Any

from quantcheck._checks.registry import SPECS
from quantcheck._errors import QuantcheckError
from quantcheck._judge.check_results import completed
from quantcheck._judge.findings import finding_of
from quantcheck._judge.gate import stored_gate, under_gate
from quantcheck._options.declared import Budgets, JudgeOptions
from quantcheck._options.gate import Gate, gate_of
from quantcheck._options.option import flag, options_of
from quantcheck._options.policy import Policy
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Check, Results, Run

_NO_SUCH_CHECK = "the release that ran it had no such check"


def rejudged(
    results: Results,
    args: JudgeOptions,
    policy: Policy,
    unapplied: Policy,
    baseline: Results | None,
) -> Results:
    """Judge a report again under its own gate, with `policy` and then `args` on top.

    `baseline` is the report that they name. `unapplied` is a policy that was only found, which is
    reported if it would have changed the gate.
    """
    run, gate = results.run, _gate(results.run, args, policy)
    budgets = [name for name in options_of(Budgets) if getattr(gate, name) is not None]
    if budgets and results.command != "compare":
        origin = (
            f", from {policy.name}," if getattr(args, budgets[0]) is None and policy.name else ""
        )
        raise QuantcheckError(
            f"{flag(budgets[0])}{origin} needs a report from `compare`, and this is from "
            f"`{results.command}`."
        )
    if baseline is not None and results.logits and run.reference:
        from quantcheck._judge.baseline import require_comparable  # It imports SciPy.

        is_answered = results.logits.kl_answers is not None
        length = run.prompts.get("max_new_tokens") if is_answered else None
        digests = {one.digest for one in results.prompts if one.digest and not one.traffic}
        require_comparable(baseline, run.reference, digests, length)
    results = _with_later_checks_noted(results)
    known = {check.name for check in results.checks}
    absent = completed({}, results.command, run.is_of_server, _NO_SUCH_CHECK)
    checks = [*results.checks, *(check for check in absent if check.name not in known)]
    original = stored_gate(run) if run.original_gate is None else run.original_gate
    is_missed = unapplied.path is not None and _gate(run, args, unapplied) != gate
    history = {
        "policy": policy.name or (None if args.fresh else run.policy),
        "original_gate": None if original == gate.values() else original,
        "unapplied_policy": unapplied.name if is_missed else None,
    }
    results = results.model_copy(update={"checks": checks, "run": run.model_copy(update=history)})
    return under_gate(results, gate, baseline)


def _with_later_checks_noted(results: Results) -> Results:
    """Add a note, and no doubt, for each check of the files that came after a report was saved."""
    statuses = {check.name: check.status for check in results.checks}
    if results.run.reference is None or statuses.get("lint-values") != "ran":
        return results
    checks, findings = list(results.checks), list(results.findings)
    for spec in SPECS.values():
        if spec.name and spec.note_if_absent and spec.name not in statuses:
            checks.append(Check(name=spec.name, status="not-applicable", reason=_NO_SUCH_CHECK))
            message = f"{spec.note_if_absent}: {_NO_SUCH_CHECK}."
            findings.append(finding_of(Problem("not-checked", message, "", severity="info")))
    return results.model_copy(update={"checks": checks, "findings": findings})


def _gate(run: Run, args: JudgeOptions, policy: Policy) -> Gate:
    kept: dict[str, Any] = {} if args.fresh else stored_gate(run)
    if later := kept.keys() - {*options_of(Budgets), "strict", "allow"}:
        raise QuantcheckError(
            f"It was judged with {flag(min(later))}, which this release does not have. Upgrade "
            "quantcheck, or pass --fresh."
        )
    values = policy.under(args)
    return gate_of(kept | values | {"allow": (*kept.get("allow", ()), *values["allow"])})
