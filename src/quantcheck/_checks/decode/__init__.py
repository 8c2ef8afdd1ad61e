"""Decoding through the KV cache, against prefill of the same tokens."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "decode",
    depends_on=("logits", "layers"),
    commands=("compare", "record"),
    codes={
        "decode-diverges": Code("defect", "engine"),
    },
)
