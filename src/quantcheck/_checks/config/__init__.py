"""The loaded config against the reference's, and whether anything was quantized at all."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    codes={
        "config-drift": Code("defect", "config", repair="function"),
        "nothing-quantized": Code("defect", "config"),
    },
)
