"""KL, perplexity and top-1 agreement under teacher forcing."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "logits",
    depends_on=("self_check",),
    commands=("compare", "record"),
    runs_on_servers=True,
    codes={
        "kl-over-budget": Code("symptom", shows_in="budget"),
        "kl-p99-over-budget": Code("symptom", shows_in="budget"),
        "top1-under-budget": Code("symptom", shows_in="budget"),
        "perplexity-over-budget": Code("symptom", shows_in="budget"),
        "kl-regression": Code("symptom", shows_in="budget"),
        "kernel-loss": Code("note"),
    },
)
