"""Run every check's rules on one engine run."""

from dataclasses import dataclass

from quantcheck._checks import registry
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.logits.tables import pooled_logits
from quantcheck._judge.budgets import default_problems
from quantcheck._judge.loss_shares import with_loss_shares
from quantcheck._schema.measurements import RAN, Checks
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Logits


@dataclass(frozen=True, slots=True)
class Diagnosis:
    case: Case
    # The default budget's problem is among them, since a rerun may explain that too.
    problems: list[Problem]
    checks: Checks
    logits: Logits | None


def diagnose(case: Case) -> Diagnosis:
    defects = _defects(case)
    found = Assessment(defects, _backed_by_data(case))
    for assess in registry.in_report_order("rules", "assess"):
        found = found.followed_by(assess(case, defects))
    logits = pooled_logits(case)
    over_budget = default_problems(logits, case.bits) if logits else []
    return Diagnosis(case, [*found.problems, *over_budget], found.checks, logits)


def _defects(case: Case) -> list[Problem]:
    """Return the root causes: those with no place first, and the rest in forward order."""
    defects: list[Problem] = []
    for find in registry.in_dependency_order("rules", "defects"):
        found = find(case, list(defects))
        replaced = {earlier for defect in found for earlier in defect.replaces}
        defects = [*(defect for defect in defects if defect not in replaced), *found]
    placed = with_loss_shares(case, [defect for defect in defects if defect.sites])
    placed.sort(key=lambda defect: case.order(defect.sites[0]))
    return [*(defect for defect in defects if not defect.sites), *placed]


def _backed_by_data(case: Case) -> Checks:
    """Return the passes' own results, less any that claims to have run and has nothing to show."""
    measured = {
        spec.name
        for folder, spec in registry.SPECS.items()
        if (was_measured := registry.function_of(folder, "rules", "was_measured"))
        and was_measured(case)
    }
    results = case.measured.checks.items()
    return {name: result for name, result in results if result != RAN or name in measured}
