"""The long context: how far it was checked, and where a model stops using it."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    depends_on=("logits",),
    codes={"long-context-diverges": Code("symptom", shows_in="scores")},
)
