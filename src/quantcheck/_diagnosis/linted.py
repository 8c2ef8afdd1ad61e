"""Lint's problems as findings, alone or beside what an engine measured."""

from collections.abc import Callable

from quantcheck._diagnosis.case import Blame, Draft
from quantcheck._lint.problems import Problem
from quantcheck._lint.run import Linted
from quantcheck._schema import sites

_BLAME: dict[str, Blame] = {
    "config-rejected": "config",
    "scheme-mismatch": "config",
    "module-list": "config",
    "config-drift": "config",
    "prompt-drift": "config",
    "stop-token-lost": "config",
    "tokenizer-truncates": "config",
    "kernel-shape": "engine",
    "tensor-parallel": "flags",
}
# What lint calls a fault, and what a run calls the same one.
_SEEN_AS = {
    "stop-token-lost": ("never-stops",),
    "dtype-narrowed": ("fp16-overflow", "fp16-headroom"),
    "cache-scales": ("kv-cache-corrupts",),
}


def lint_drafts(linted: Linted) -> list[Draft]:
    return [_draft(problem, linted) for problem in linted.problems]


def merged(
    measured: list[Draft], linted: list[Draft], name_of: Callable[[str], str], *, loaded: bool
) -> list[Draft]:
    """One cause stays one finding. `loaded` means that the release which lint judged has run."""
    kept = [draft for draft in linted if all(draft.code != it.code for it in measured)]
    for draft in kept:
        same = [it for it in measured if it.cause is None and _is_same(draft, it, name_of)]
        if same and draft.severity == "fail":
            for effect in same:
                effect.cause = draft
        elif same and same[0].severity != "info":
            draft.cause = same[0]
        elif loaded and draft.severity == "fail" and draft.evidence.get("effect") == "likely-crash":
            draft.severity, draft.blame = "warn", None
            draft.message += " The vLLM that ran here took it all the same."
    return [*kept, *measured]


def explain_crash(crash: Draft, linted: list[Draft]) -> None:
    """The crash stays a finding of its own, so that waiving lint's does not hide it."""
    suspects = [it for it in linted if it.severity == "fail" and it.evidence["effect"] != "misload"]
    suspects = suspects or [it for it in linted if it.severity == "fail" and it.sites]
    if suspects and not crash.evidence.get("verified"):
        cause = suspects[0]
        place = f" at {cause.modules[0]}" if cause.modules else ""
        crash.message += f" Lint explains it as {cause.code}{place}: {cause.message}"
        crash.fix = f"{cause.fix} The log is {crash.evidence['log']}"
        crash.evidence["lint"] = [it.code for it in suspects]


def _draft(problem: Problem, linted: Linted) -> Draft:
    return Draft(
        problem.code,
        problem.severity,
        problem.message,
        problem.fix,
        sites=list(map(linted.site_of, problem.modules)),
        blame=_BLAME.get(problem.code, "weights") if problem.severity == "fail" else None,
        evidence=problem.evidence | {"effect": problem.effect},
        modules=list(problem.modules),
    )


def _is_same(linted: Draft, measured: Draft, name_of: Callable[[str], str]) -> bool:
    if measured.code in _SEEN_AS.get(linted.code, ()):
        return True
    if measured.blame is None or linted.evidence.get("effect") == "crash" or not measured.sites:
        return False
    # An expert is measured whole, and linted by its projections.
    place = name_of(measured.sites[0])
    is_expert = ".experts." in place
    return any(it == place or (is_expert and sites.is_within(it, place)) for it in linted.modules)
