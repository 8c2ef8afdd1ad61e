"""A toy check: whether the first layer's output is much larger than the reference's."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "toy",
    depends_on=("logits",),
    codes={"toy-grew": Code("note")},
    commands=("compare", "record"),
)
