"""Each layer's drift from the reference, and its own error on the reference's input."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "layers",
    depends_on=("range", "probes", "moe", "weights", "profiles"),
    commands=("compare", "record"),
    codes={
        "layer-diverges": Code("defect", "unknown", repair="weights"),
        "loss-sources": Code("note"),
    },
)
