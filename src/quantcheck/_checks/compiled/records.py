"""The engine runs with compilation on."""

from quantcheck._schema.measurements import CheckResult, Crash, Measurements, Record


class CompiledRuns(Record):
    # A CheckResult says why QUANT was not run.
    quantized: Measurements | Crash | CheckResult | None = None
    # The reference is run only if QUANT fails.
    reference: Measurements | Crash | None = None
