"""What a rule says is wrong, from the files or from a run. The judge makes findings of these."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from quantcheck._checks.registry import CODES
from quantcheck._schema.codes import Blame
from quantcheck._schema.report import Severity

Release = tuple[int, int]
# The source of every minor release in this range was read for the rules' own ranges.
OLDEST, NEWEST = (0, 11), (0, 36)
# `likely-crash` hangs on a model's own loader, so a run in the engine can refute it.
Effect = Literal["crash", "likely-crash", "misload"]


@dataclass(frozen=True, slots=True)
class Scope:
    """The vLLM releases and the hardware that a rule holds for."""

    since: Release = OLDEST
    until: Release = NEWEST
    gpu_only: bool = False
    # The rule applies only under `--quantization` with this value.
    forced: str | None = None

    def __str__(self) -> str:
        if self.until == NEWEST:
            releases = f"{release_name(self.since)} and later"
        else:
            releases = " to ".join(dict.fromkeys(map(release_name, (self.since, self.until))))
        forced = f" with --quantization {self.forced}" if self.forced else ""
        return f"vLLM {releases}{' on a GPU' if self.gpu_only else ''}{forced}"


EVERYWHERE = Scope()


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    code: str
    message: str
    fix: str
    # As the checkpoint spells them. The first is its location.
    modules: tuple[str, ...] = ()
    severity: Severity = "fail"
    # What vLLM will do. Only lint says, and it says so of all its problems.
    effect: Effect | None = None
    scope: Scope = EVERYWHERE
    # For the reader. No rule decides by it.
    evidence: dict[str, Any] = field(default_factory=dict)
    # The same places as `modules`. A rule gives whichever it knows, and the other is filled in.
    sites: tuple[str, ...] = ()
    # In place of its code's usual blame.
    blame: Blame | None = None
    # The share of the model's loss that a defect can account for, where that is known.
    loss_share: float | None = None
    # The defect was seen to affect generation, whatever it does to the scores.
    spoils_answers: bool = False
    # If a rerun verified the defect: the `key` of each problem that the rerun did not have.
    cures: tuple[str, ...] = ()
    # The share of the loss that must go for a broken budget to hold.
    excess: float | None = None
    # Earlier checks' defects with the same cause, which this one is reported in place of.
    replaces: "tuple[Problem, ...]" = ()

    @property
    def key(self) -> str:
        """An identity that is the same in two runs that have the same problem."""
        return " ".join((self.code, self.severity, *self.sites[:1]))

    @property
    def blamed(self) -> Blame | None:
        """Whose fault it is, if it is a defect."""
        return (self.blame or CODES[self.code].blame) if self.severity == "fail" else None


def release_name(release: Release) -> str:
    return "{}.{}".format(*release)


def release_of(version: str) -> Release | None:
    match = re.match(r"\s*v?(\d{1,4})\.(\d{1,4})(?!\d)", version)
    return (int(match[1]), int(match[2])) if match else None
