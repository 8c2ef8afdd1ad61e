"""Task recovery: lm-eval's scores for QUANT over the reference's, item by item."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "tasks",
    depends_on=("logits",),
    commands=("compare", "record"),
    runs_on_servers=True,
    applies=lambda evidence: bool(evidence.run.tasks),
    codes={
        "task-regression": Code("symptom", shows_in="budget"),
        "recovery-under-budget": Code("symptom", shows_in="budget"),
        "recovery-uncertain": Code("note", shows_in="budget"),
    },
)
