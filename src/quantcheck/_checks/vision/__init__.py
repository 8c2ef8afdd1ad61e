"""Prompts with images, and the vision tower's layers."""

from quantcheck._checks.spec import CheckSpec

CHECK = CheckSpec(
    "images",
    # On the reference, tracing the tower's wiring replaces the trace that those two read.
    depends_on=("probes", "moe"),
    commands=("compare", "record", "smoke"),
    applies=lambda evidence: (
        not evidence.served
        and any(0 < len(prompt.images) <= evidence.flags.max_images for prompt in evidence.prompts)
    ),
)
