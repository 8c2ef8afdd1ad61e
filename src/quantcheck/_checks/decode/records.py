"""What teacher-forced decoding measured."""

from quantcheck._schema.measurements import DecodeRun, Record


class DecodeRecord(Record):
    runs: list[DecodeRun] = []
