"""What `repair` did, as tables."""

from quantcheck._report.tables import Table
from quantcheck._report.text import number, shortened, size
from quantcheck._schema.report import Results
from quantcheck._wording import some

_NAMED, _BAR = 3, 16


def repair_tables(results: Results) -> list[Table]:
    if (repair := results.repair) is None:
        return []

    changes = [(it.finding, it.change, some(it.modules, _NAMED)) for it in repair.changes]
    nothing = "Nothing was changed." if repair.out else "Nothing was written."
    top = max((it.kl or 0 for it in repair.steps), default=0) or 1
    steps = [
        (
            f"{it.groups}{' (kept)' * (it.groups == repair.groups > 0)}",
            size(it.added_bytes),
            *map(number, (it.kl_choosing, it.kl_confirming, it.kl)),
            "█" * round(_BAR * (it.kl or 0) / top),
        )
        for it in repair.steps
    ]
    return [
        Table("Changes", ("For", "Change", "Modules"), changes or [("", nothing, "")]),
        Table(
            "Not mended",
            ("Finding", "Why"),
            [(it.finding, shortened(it.reason, 400)) for it in repair.unmended],
        ),
        Table(
            "KL against size",
            ("Groups in 16 bits", "Added", "Choosing", "Confirming", "All", ""),
            steps,
            "Half of the prompts chose the groups, and the other half confirmed the gain.",
        ),
    ]


def ignore_lists(results: Results) -> dict[str, str]:
    """By quantizer, the argument that makes the same choice."""
    return results.repair.ignore if results.repair else {}
