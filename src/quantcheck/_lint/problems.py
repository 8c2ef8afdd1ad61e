"""The target that a checkpoint is linted for, and the grouping of problems by cause."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import (
    EVERYWHERE,
    NEWEST,
    OLDEST,
    Problem,
    Release,
    Scope,
)
from quantcheck._wording import some


@dataclass(frozen=True, slots=True)
class Target:
    """Where the checkpoint is to be served."""

    release: Release
    on_gpu: bool
    flags: EngineFlags

    def is_in(self, scope: Scope) -> bool:
        """Whether a rule with this scope holds here. An unknown release counts as the nearest."""
        return (
            scope.since <= min(max(self.release, OLDEST), NEWEST) <= scope.until
            and (self.on_gpu or not scope.gpu_only)
            and scope.forced in (None, self.flags.quantization)
        )

    def with_scope(self, problem: Problem) -> Problem:
        """Add a problem's scope to its message, and make it a warning if this is outside it."""
        scope, holds = problem.scope, self.is_in(problem.scope)
        if scope == EVERYWHERE:
            return problem
        return replace(
            problem,
            message=f"{problem.message} This {'holds' if holds else 'holds only'} on {scope}.",
            severity=problem.severity if holds else "warn",
            evidence=problem.evidence | {"holds_for": str(scope)},
        )


def grouped(problems: Iterable[Problem], order: Callable[[str], Any]) -> list[Problem]:
    """One problem for each cause, in the `order` of modules. The first supplies the message."""
    causes = defaultdict(list)
    for problem in problems:
        wording = re.sub(r"\d[\d,.e+-]*", "N", problem.message)
        causes[problem.code, problem.severity, problem.scope, problem.fix, wording].append(problem)
    merged = []
    for alike in causes.values():
        modules = sorted({name for problem in alike for name in problem.modules}, key=order)
        first = next(problem for problem in alike if not modules or modules[0] in problem.modules)
        message = first.message + _extent(modules)
        merged.append(replace(first, message=message, modules=tuple(modules)))
    return sorted(merged, key=lambda problem: [order(name) for name in problem.modules[:1]])


def natural_order(name: str) -> list[str]:
    """A sort key under which layer 9 comes before layer 10."""
    return [part.rjust(8, "0") if part.isdigit() else part for part in name.split(".")]


def _extent(modules: list[str]) -> str:
    if len(modules) < 2:
        return ""
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in modules)
    return f" It affects {len(modules):,} modules ({some(kinds)})."
