"""Static activation and KV-cache scales, judged by what they do to the reference's activations."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    depends_on=("layers",),
    codes={
        "activation-scales": Code("defect", "weights", repair="keep-16-bit"),
        "weight-only-kernel": Code("note"),
    },
)
