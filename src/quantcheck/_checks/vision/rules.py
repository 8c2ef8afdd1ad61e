"""The vision tower's rows in the report. Its defects are found by the probes and the layers."""

from quantcheck._checkpoint.auxiliary import VISION
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.case import Case
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.tables import median_of, peaks
from quantcheck._schema import report, sites
from quantcheck._schema.measurements import RAN


def was_measured(case: Case) -> bool:
    return any(map(sites.is_auxiliary, case.ranges))


def conclude(evidence: Evidence, case: Case, so_far: Assessment) -> Assessment:
    run = so_far.marking_exercised(VISION) if so_far.checks.get("images") == RAN else {}
    return Assessment(tables={"tower": tower(case)}, run=run)


def tower(case: Case) -> list[report.End]:
    """Return a row for each of the vision tower's blocks and its connector, in forward order.

    A block's own output has a range, and so do its parts, which get no row.
    """
    record = case.of(LayersRecord)
    return [
        report.End(
            module=case.naming.module(site),
            drift=median_of(record.drift.get(site)),
            own_error=median_of(record.own_error.get(site)),
            **peaks(case, site),
        )
        for site in case.ranges
        if sites.is_auxiliary(site) and site == sites.group_of(site)
    ]
