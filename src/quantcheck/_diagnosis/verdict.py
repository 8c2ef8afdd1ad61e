"""Drafts into findings, and findings and checks into the verdict."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from quantcheck._diagnosis.case import Draft
from quantcheck._options import Gate
from quantcheck._schema import sites
from quantcheck._schema.names import CHECKS
from quantcheck._schema.report import Check, Finding, Location, Verdict

_SEVERITY_ORDER = ("fail", "warn", "info")


def findings(drafts: list[Draft], name_of: Callable[[str], str], gate: Gate) -> list[Finding]:
    ordered = sorted(drafts, key=lambda draft: _SEVERITY_ORDER.index(draft.severity))
    found = []
    for draft in ordered:
        names = draft.modules or list(dict.fromkeys(map(name_of, draft.sites)))
        evidence = dict(draft.evidence)
        if draft.blame:
            evidence["blame"] = draft.blame
        if len(names) > 1:
            evidence["modules"] = names
        found.append(
            Finding(
                code=draft.code,
                severity=draft.severity,
                message=draft.message,
                fix=draft.fix,
                location=_location(draft, name_of) if draft.sites else None,
                evidence=evidence,
                caused_by=ordered.index(draft.cause) if draft.cause in ordered else None,
                allowed=_is_waived(gate, draft.code, names),
            )
        )
    return found


def first_divergent(
    drafts: list[Draft], order: Callable[[str], tuple[float, float]], name_of: Callable[[str], str]
) -> Location | None:
    placed = (draft for draft in drafts if draft.blame and draft.sites)
    first = min(placed, key=lambda draft: order(draft.sites[0]), default=None)
    return _location(first, name_of) if first else None


def checks(skipped: dict[str, str], not_applicable: dict[str, str], gate: Gate) -> list[Check]:
    def check(name: str) -> Check:
        if name in not_applicable:
            return Check(name=name, status="not-applicable", reason=not_applicable[name])
        if name in skipped:
            allowed = name in gate.allow
            return Check(name=name, status="skipped", reason=skipped[name], allowed=allowed)
        return Check(name=name, status="ran")

    return [check(name) for name in CHECKS]


def verdict(found: list[Finding], checked: list[Check]) -> Verdict:
    severities = {finding.severity for finding in found if not finding.allowed}
    if "fail" in severities:
        return "fail"
    if any(check.status == "skipped" and not check.allowed for check in checked):
        return "inconclusive"
    return "warn" if "warn" in severities else "pass"


def _location(draft: Draft, name_of: Callable[[str], str]) -> Location:
    site = draft.sites[0]
    module = draft.modules[0] if draft.modules else name_of(site)
    return Location(layer=sites.layer_of(site), module=module)


def _is_waived(gate: Gate, code: str, modules: list[str]) -> bool:
    """A finding that covers several modules is waived only if all of them are."""
    if code in gate.allow:
        return True
    globs = [glob for name, _, glob in (it.partition(":") for it in gate.allow) if name == code]
    return bool(modules) and all(any(fnmatchcase(it, glob) for glob in globs) for it in modules)
