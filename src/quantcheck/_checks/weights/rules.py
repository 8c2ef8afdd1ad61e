"""The `weights` check's findings, less those that lint's own rules have made already."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from quantcheck._checks.assessment import Assessment
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.registry import CODES
from quantcheck._checks.weights import CHECK
from quantcheck._checks.weights.faults import PRUNED, UNKNOWN_BASIS, Verdicts, judge_weights
from quantcheck._checks.weights.findings import weight_problems
from quantcheck._checks.weights.records import TOO_LARGE, Comparison
from quantcheck._checks.weights.schemes import parameters_by_scheme
from quantcheck._lint.records import Linted
from quantcheck._schema.measurements import RAN, CheckResult, Measurements, not_applicable, skipped
from quantcheck._schema.problems import Problem
from quantcheck._wording import some

if TYPE_CHECKING:
    from quantcheck._checks.case import Case

_MOST_NAMED = 3


def defects(case: "Case", earlier: list[Problem]) -> list[Problem]:
    # Imported here, so that lint does not wait for the probes' rules and SciPy.
    from quantcheck._checks.probes.rules import is_aligned
    from quantcheck._checks.weights.in_run import merged, verdicts_of

    if not is_aligned(case):
        return []
    found = [problem for problem in weight_problems(verdicts_of(case)) if problem.blamed]
    probed = [
        defect for defect in earlier if defect.sites and defect.blamed in ("weights", "unknown")
    ]
    return merged(case, found, probed)


def assess_files(evidence: Evidence, so_far: Assessment) -> Assessment:
    if (linted := evidence.linted) is None:
        return Assessment()
    tables = {"quantization": parameters_by_scheme(linted.inventory)}
    comparison = evidence.common.of(Comparison)
    if not comparison.is_made:
        if comparison.why_not is None:
            why = "the weights were not read" if evidence.run.reference else "there is no reference"
            return Assessment(checks={"weights": not_applicable(why)}, tables=tables)
        message = f"{CHECK.note_if_absent}: {comparison.why_not}."
        note = Problem("not-checked", message, "", severity="info")
        return Assessment([note], {"weights": not_applicable(comparison.why_not)}, tables)
    named = _named_by_lint(linted)
    verdicts = _without(judge_weights(comparison), named)
    problems = weight_problems(verdicts)
    if isinstance(evidence.measured, Measurements):
        # The run has weighed the defects, and its coverage says what no probe measured either.
        warnings = [problem for problem in problems if not problem.blamed]
        return Assessment(warnings, {"weights": RAN}, tables)
    checks = {"weights": _result(comparison, verdicts)}
    return Assessment([*problems, *_notes(verdicts)], checks, tables)


def _named_by_lint(linted: Linted) -> set[str]:
    return {
        module
        for problem in linted.problems
        if problem.blamed
        and CODES[problem.code].repair in ("weights", "keep-16-bit", "ignore-list")
        for module in problem.modules
    }


def _without(verdicts: Verdicts, modules: set[str]) -> Verdicts:
    """The verdicts less what they say of these modules."""
    not_judged = {
        reason: left
        for reason, names in verdicts.not_judged.items()
        if (left := [name for name in names if modules.isdisjoint((name, name.rpartition(".")[0]))])
    }
    return replace(
        verdicts,
        faults=[fault for fault in verdicts.faults if fault.matrix.module not in modules],
        changed=[one for one in verdicts.changed if one.name.rpartition(".")[0] not in modules],
        not_judged=not_judged,
    )


def _result(comparison: Comparison, verdicts: Verdicts) -> CheckResult:
    """With no engine, nothing else can clear weights that were not read, or that differ."""
    for reason in (PRUNED, UNKNOWN_BASIS, TOO_LARGE):
        is_mostly_judged = 2 * len(verdicts.judged) > len(comparison.matrices)
        is_expected = reason == UNKNOWN_BASIS and comparison.is_rebased and is_mostly_judged
        if not is_expected and (names := verdicts.not_judged.get(reason)):
            return skipped(f"{some(dict.fromkeys(names), _MOST_NAMED)}: {reason}")
    return RAN


def _notes(verdicts: Verdicts) -> Iterator[Problem]:
    for reason, names in verdicts.not_judged.items():
        modules = list(dict.fromkeys(names))
        message = f"The weights of {some(modules, _MOST_NAMED)} were not judged: {reason}."
        yield Problem("not-checked", message, "", severity="info", evidence={"modules": modules})
