"""The activations' ranges, which other checks' passes gather with `watch_ranges`."""

from itertools import chain

from quantcheck._checks.range import capture
from quantcheck._checks.session import Session
from quantcheck._schema.measurements import Range


def read_ranges(session: Session) -> list[Range]:
    """Return each site's range over every rank and every pass so far, in forward order."""
    merged: dict[str, Range] = {}
    for seen in chain.from_iterable(session.call_all(capture.ranges)):
        kept = merged.setdefault(seen.site, seen)
        kept.absmax = max(kept.absmax, seen.absmax)
        kept.non_finite = max(kept.non_finite, seen.non_finite)
    return list(merged.values())
