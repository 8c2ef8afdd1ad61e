"""Whether the hooks understand this model: its structure, and its residual stream."""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec(
    "self-check",
    # Generation goes first and unhooked, so that a crash there is plainly the model's.
    depends_on=("generation",),
    commands=("compare", "record", "smoke"),
)
