from quantcheck._schema.measurements import Record


class ToyRecord(Record):
    growth: float | None = None
