"""What several checks' tables in the report share."""

import math
from typing import Any

from quantcheck._checks.case import Case
from quantcheck._schema import report, sites
from quantcheck._schema.measurements import Deviation, Range


def median_of(deviation: Deviation | None) -> float | None:
    return deviation.median if deviation else None


def peaks(case: Case, outer: str) -> dict[str, Any]:
    """Over the site and everything in it. The non-finite count is of the site's own output."""

    def peak(ranges: dict[str, Range]) -> float | None:
        return max(
            (it.absmax for s, it in ranges.items() if sites.is_within(s, outer)), default=None
        )

    count = case.ranges[outer].non_finite if outer in case.ranges else 0
    return {
        "absmax": math.inf if count else peak(case.ranges),
        "absmax_reference": peak(case.reference_ranges),
        "non_finite": count,
    }


def rounded(values: list[float]) -> report.Series:
    return [float(f"{value:.3g}") for value in values]
