"""What the rules make of an engine's run, or of a server's answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quantcheck._schema import sites
from quantcheck._schema.measurements import Checks
from quantcheck._schema.problems import Problem

# Sorts sites as the model runs them.
Order = Callable[[str], tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Assessment:
    problems: list[Problem] = field(default_factory=list)
    checks: Checks = field(default_factory=dict)
    # Keys of the report, and of its `run`.
    tables: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    order: Order = sites.forward_order
