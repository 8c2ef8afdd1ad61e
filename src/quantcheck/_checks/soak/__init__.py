"""`--soak`: many requests of mixed, concurrent traffic, and a bound on the rate of bad replies."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "soak",
    depends_on=("streaming",),
    commands=("compare", "smoke"),
    runs_on_servers=True,
    applies=lambda evidence: evidence.run.is_of_server and "--soak" in evidence.run.command,
    codes={"soak-garbage": Code("defect", "engine"), "soak-loops": Code("defect", "engine")},
)
