"""Speculative decoding: the acceptance rate against the reference's."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "speculation",
    commands=("compare", "record", "smoke"),
    applies=lambda evidence: (
        bool(evidence.flags.speculation) and "speculative" in evidence.capabilities.modes
    ),
    codes={
        "drafts-rejected": Code("defect", "unknown"),
    },
)
