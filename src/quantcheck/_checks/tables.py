"""Columns that several checks' tables in the report share."""

import math
from typing import Any

from quantcheck._checks.case import Case
from quantcheck._schema import report, sites
from quantcheck._schema.measurements import Deviation, Range


def median_of(deviation: Deviation | None) -> float | None:
    return deviation.median if deviation else None


def peaks(case: Case, outer: str) -> dict[str, Any]:
    """Return a row's activation columns: each model's absmax over a site and everything in it.

    The non-finite count is of the site's own output.
    """
    non_finite = case.ranges[outer].non_finite if outer in case.ranges else 0
    return {
        "absmax": math.inf if non_finite else _absmax(case.ranges, outer),
        "absmax_reference": _absmax(case.reference_ranges, outer),
        "non_finite": non_finite,
    }


def rounded(values: list[float]) -> report.Series:
    """Round to three significant digits, which keeps a report small."""
    return [float(f"{value:.3g}") for value in values]


def _absmax(ranges: dict[str, Range], outer: str) -> float | None:
    inside = (peak.absmax for site, peak in ranges.items() if sites.is_within(site, outer))
    return max(inside, default=None)
