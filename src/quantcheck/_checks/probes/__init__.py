"""Each projection and norm, called through the engine's own loader and kernel."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "probes",
    depends_on=("config", "logits"),
    commands=("compare", "record"),
    codes={
        "basis-changed": Code("note"),
    },
)
