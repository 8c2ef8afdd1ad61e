"""What `repair` did, as tables."""

from quantcheck._report.tables import Table
from quantcheck._report.text import number, shortened, size
from quantcheck._schema.report import Repair, Results
from quantcheck._wording import some

_MODULES_NAMED, _BAR_WIDTH = 3, 16


def repair_tables(results: Results) -> list[Table]:
    """Return the changes, what was not repaired and the search's curve, if `repair` ran."""
    if (repair := results.repair) is None:
        return []
    changes = [
        (change.finding, change.change, some(change.modules, _MODULES_NAMED))
        for change in repair.changes
    ]
    nothing = "Nothing was changed." if repair.out else "Nothing was written."
    unrepaired = [(entry.finding, shortened(entry.reason, 400)) for entry in repair.unmended]
    return [
        Table("Changes", ("For", "Change", "Modules"), changes or [("", nothing, "")]),
        Table("Not repaired", ("Finding", "Why"), unrepaired),
        _kl_against_size(repair),
    ]


def ignore_lists(results: Results) -> dict[str, str]:
    """Return, by quantizer, the argument that keeps the same modules in 16 bits."""
    return results.repair.ignore if results.repair else {}


def _kl_against_size(repair: Repair) -> Table:
    top = max((step.kl or 0 for step in repair.steps), default=0) or 1
    rows = [
        (
            f"{step.groups} (kept)" if step.groups == repair.groups > 0 else str(step.groups),
            size(step.added_bytes),
            *map(number, (step.kl_choosing, step.kl_confirming, step.kl)),
            "█" * round(_BAR_WIDTH * (step.kl or 0) / top),
        )
        for step in repair.steps
    ]
    return Table(
        "KL against size",
        ("Groups in 16 bits", "Added", "Choosing", "Confirming", "All", ""),
        rows,
        "Half of the prompts chose the groups, and the other half confirmed the gain.",
    )
