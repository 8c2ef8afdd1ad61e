"""Every tensor of QUANT against the reference's, from the files and with no engine.

`comparison.py` measures, against the reference's weights or a recording's sketches of them.
`faults.py` judges those measurements, and `findings.py` words the result.
"""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

_DEFECT = Code("defect", "weights", formerly=("layer-diverges",), repair="weights")

CHECK = CheckSpec(
    "weights",
    depends_on=("probes", "moe", "vision"),
    codes={
        "weights-differ": _DEFECT,
        "not-from-reference": _DEFECT,
        "zeroed-weights": Code("note"),
    },
    commands=("compare", "lint"),
    needs_engine=False,
    # Its rules give it a row wherever the files were read.
    applies=lambda _: False,
    note_if_absent="Not every weight was compared with the reference's",
)
