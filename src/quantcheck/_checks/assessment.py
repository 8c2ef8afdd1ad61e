"""What the rules make of an engine's run, or of a server's answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quantcheck._schema import sites
from quantcheck._schema.measurements import Checks
from quantcheck._schema.problems import Problem

# A key that sorts sites in the order of the forward pass.
Order = Callable[[str], tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Assessment:
    problems: list[Problem] = field(default_factory=list)
    checks: Checks = field(default_factory=dict)
    # Keys of the report, and of its `run`.
    tables: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    order: Order = sites.forward_order

    def followed_by(self, later: "Assessment") -> "Assessment":
        """Merge two assessments. Where both have a key, the later one's value is kept."""
        return Assessment(
            [*self.problems, *later.problems],
            self.checks | later.checks,
            self.tables | later.tables,
            self.run | later.run,
            self.order,
        )

    def marking_exercised(self, part: str) -> dict[str, Any]:
        """Return the `run` keys that say that prompts did run this auxiliary part."""
        return {"not_exercised": [other for other in self.run["not_exercised"] if other != part]}
