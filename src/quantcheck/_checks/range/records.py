"""The peak activations of a run."""

from quantcheck._schema.measurements import Range, Record


class RangeRecord(Record):
    # In forward order.
    ranges: list[Range] = []
