"""NaN, infinity and float16 overflow in the activations of the scoring pass."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "range",
    depends_on=("logits",),
    commands=("compare", "record", "smoke"),
    codes={
        "non-finite": Code("defect", "unknown", repair="weights"),
        "fp16-overflow": Code("defect", "dtype", repair="dtype"),
        "fp16-headroom": Code("note", repair="dtype"),
    },
)
