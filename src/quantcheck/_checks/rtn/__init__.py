"""The RTN baseline: the KL that plain round-to-nearest in QUANT's scheme costs this reference.

A recording is made before that scheme is known. So the reference's run measures how sensitive each
part of the model is to rounding, and how much error each format gives each projection.
"""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    depends_on=("layers", "vision"),
    codes={"kl-above-rtn": Code("symptom", shows_in="budget", formerly=("kl-over-budget",))},
)
