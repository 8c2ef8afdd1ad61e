"""The engine's own error from run to run, which the other checks add to their limits."""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec(depends_on=("probes", "moe", "layers", "vision"), commands=("compare", "record"))
