"""Routed experts: routing agreement, and a probe of every expert."""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec(
    "experts",
    depends_on=("probes",),
    commands=("compare", "record"),
)
