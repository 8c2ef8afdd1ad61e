"""A server's streamed answers, against its unstreamed ones."""

from quantcheck._checks.spec import CheckSpec
from quantcheck._schema.codes import Code

CHECK = CheckSpec(
    "stream",
    depends_on=("serving",),
    commands=("compare", "smoke"),
    runs_on_servers=True,
    applies=lambda evidence: evidence.run.is_of_server,
    codes={"stream-diverges": Code("defect", "engine")},
)
