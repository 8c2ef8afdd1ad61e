"""The engine run with speculative decoding on."""

from quantcheck._schema.measurements import Crash, Measurements, Record, Speculation


class SpeculationRecord(Record):
    speculation: Speculation | None = None


class SpeculativeRun(Record):
    quantized: Measurements | Crash | None = None
