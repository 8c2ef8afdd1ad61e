"""Whether each of QUANT's tensors was measured, or equals the reference's."""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec(
    "coverage", depends_on=("probes", "moe", "weights", "profiles", "layers"), needs_engine=False
)
