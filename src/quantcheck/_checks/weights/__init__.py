"""The tensors that no probe reaches, compared from the files."""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec(
    depends_on=("probes", "moe", "vision"),
)
