"""What a rule reports, and the vLLM releases and hardware that it holds for."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from quantcheck._errors import QuantcheckError
from quantcheck._options import EngineFlags
from quantcheck._schema.report import Severity

Release = tuple[int, int]
# The source of every minor release in this range was read for the rules' own ranges.
OLDEST, NEWEST = (0, 11), (0, 35)
# `likely-crash` hangs on a model's own loader, so a run in the engine can refute it.
Effect = Literal["crash", "likely-crash", "misload"]
_MOST_NAMED = 7


@dataclass(frozen=True, slots=True)
class Target:
    """Where the checkpoint is to be served."""

    release: Release
    on_gpu: bool
    flags: EngineFlags


@dataclass(frozen=True, slots=True)
class Scope:
    since: Release = OLDEST
    until: Release = NEWEST
    gpu_only: bool = False
    # It bites only under `--quantization` with this value.
    forced: str | None = None

    def holds(self, target: Target) -> bool:
        return (
            self.since <= min(max(target.release, OLDEST), NEWEST) <= self.until
            and (target.on_gpu or not self.gpu_only)
            and self.forced in (None, target.flags.quantization)
        )

    def __str__(self) -> str:
        if self.until == NEWEST:
            releases = f"{spelled(self.since)} and later"
        else:
            releases = " to ".join(dict.fromkeys(map(spelled, (self.since, self.until))))
        forced = f" with --quantization {self.forced}" if self.forced else ""
        return f"vLLM {releases}{' on a GPU' if self.gpu_only else ''}{forced}"


EVERYWHERE = Scope()


@dataclass(frozen=True, slots=True)
class Problem:
    code: str
    message: str
    fix: str
    # As the checkpoint spells them.
    modules: tuple[str, ...] = ()
    severity: Severity = "fail"
    effect: Effect = "misload"
    scope: Scope = EVERYWHERE
    evidence: dict[str, Any] = field(default_factory=dict)

    def under(self, target: Target) -> "Problem":
        """It fails where it holds, and warns where it holds only for others."""
        if self.scope == EVERYWHERE:
            return self
        holds = self.scope.holds(target)
        return replace(
            self,
            message=f"{self.message} This {'holds' if holds else 'bites only'} on {self.scope}.",
            severity=self.severity if holds else "warn",
            evidence=self.evidence | {"holds_for": str(self.scope)},
        )


def grouped(problems: Iterable[Problem], order: Callable[[str], Any]) -> list[Problem]:
    """One problem for each cause, in the `order` of modules. The first supplies the message."""
    causes = defaultdict(list)
    for problem in problems:
        wording = re.sub(r"\d[\d,.e+-]*", "N", problem.message)
        causes[problem.code, problem.severity, problem.scope, problem.fix, wording].append(problem)
    merged = []
    for alike in causes.values():
        modules = sorted({name for it in alike for name in it.modules}, key=order)
        first = next(it for it in alike if not modules or modules[0] in it.modules)
        message = first.message + _extent(modules)
        merged.append(replace(first, message=message, modules=tuple(modules)))
    return sorted(merged, key=lambda it: [order(name) for name in it.modules[:1]])


def natural_order(name: str) -> list[str]:
    """Layer 9 comes before layer 10."""
    return [part.rjust(8, "0") if part.isdigit() else part for part in name.split(".")]


def some(names: Iterable[object]) -> str:
    listed = list(map(str, names))
    rest = len(listed) - _MOST_NAMED
    return ", ".join(listed[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def parse_release(text: str) -> Release:
    match = re.match(r"\s*v?(\d{1,4})\.(\d{1,4})(?!\d)", text)
    if match is None:
        raise QuantcheckError(f"--vllm-version {text}: give a release, such as {spelled(NEWEST)}.")
    return int(match[1]), int(match[2])


def spelled(release: Release) -> str:
    return "{}.{}".format(*release)


def _extent(modules: list[str]) -> str:
    if len(modules) < 2:
        return ""
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in modules)
    return f" It affects {len(modules):,} modules ({some(kinds)})."
