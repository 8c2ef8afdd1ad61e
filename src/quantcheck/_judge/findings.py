"""Turn problems into the report's findings."""

from quantcheck._checks.assessment import Order
from quantcheck._checks.registry import CODES
from quantcheck._judge.causes import cause_of
from quantcheck._schema import sites
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Finding, Location


def linked(problems: list[Problem]) -> list[Finding]:
    """Return a finding for each problem, in the same order, linked to its cause."""

    def finding(problem: Problem) -> Finding:
        edge = cause_of(problem, problems)
        if edge is None:
            return finding_of(problem)
        index = problems.index(edge.cause)
        if edge.absorbs:
            return under(problem, finding(edge.cause), index)
        return finding_of(problem).model_copy(update={"caused_by": index})

    return list(map(finding, problems))


def finding_of(problem: Problem) -> Finding:
    modules = list(problem.modules)
    facts = {"effect": problem.effect, "blame": problem.blamed, "modules": modules[1:] and modules}
    place = Location(layer=sites.layer_of(problem.sites[0]), module=modules[0]) if modules else None
    return Finding(
        code=problem.code,
        severity=problem.severity,
        message=problem.message,
        fix=problem.fix,
        location=place,
        evidence=problem.evidence | {key: fact for key, fact in facts.items() if fact},
        loss_share=problem.loss_share,
    )


def under(effect: Problem, cause: Finding, index: int) -> Finding:
    """Return the finding for an effect that takes its cause's fix, and has no blame of its own."""
    own = finding_of(effect)
    evidence = {key: fact for key, fact in own.evidence.items() if key != "blame"}
    taken = {"fix": cause.fix, "location": own.location or cause.location, "caused_by": index}
    return own.model_copy(update=taken | {"evidence": evidence})


def first_divergent(problems: list[Problem], found: list[Finding], order: Order) -> Location | None:
    """Return the location of the first defect in the forward pass."""
    pairs = zip(problems, found, strict=True)
    placed = [
        (order(problem.sites[0]), finding.location)
        for problem, finding in pairs
        if problem.sites and blame_of(finding)
    ]
    return min(placed, key=lambda pair: pair[0])[1] if placed else None


def blame_of(finding: Finding) -> str | None:
    return finding.evidence.get("blame")


def modules_named(finding: Finding) -> set[str]:
    others = finding.evidence.get("modules")
    named = set(map(str, others)) if isinstance(others, list) else set()
    return named | {finding.location.module} if finding.location else named


def repair_for(finding: Finding) -> str | None:
    """Return the kind of repair for a finding, or None if `repair` has none.

    A symptom goes with its cause, and an engine can't be repaired.
    """
    code, blame = CODES.get(finding.code), blame_of(finding)
    if code is None or finding.allowed or finding.severity == "info":
        return None
    # No change to the files undoes an engine flag.
    if "flag" in finding.evidence or (finding.code, blame) == ("prompt-drift", "flags"):
        return None
    if (
        code.kind == "symptom"
        or code.repair in ("weights", "keep-16-bit")
        or finding.code == "flag-corrupts"
    ):
        own = {"never-stops": "config", "flag-corrupts": "dtype", "kernel-shape": "engine"}
        return code.repair if blame in (own.get(finding.code, "weights"), "unknown") else None
    return code.repair
