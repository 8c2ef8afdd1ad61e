"""A running server: against the reference, and against itself under load and caching."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

# The conditions under which a server is held to itself.
SERVING_CHECKS = ("prefix-cache", "later-turn", "load", "decode", "long-prompt")

CHECK = CheckSpec(
    depends_on=("logits", "generation"),
    other_names=("prompt", "answers", *(name for name in SERVING_CHECKS if name != "decode")),
    codes={
        "prefix-cache-diverges": Code("defect", "engine"),
        "later-turn-diverges": Code("defect", "engine"),
        "load-diverges": Code("defect", "engine"),
        "long-prompt-diverges": Code("defect", "engine"),
        "answers-diverge": Code("defect", "engine"),
        "stops-early": Code("symptom", shows_in="answers"),
    },
)
