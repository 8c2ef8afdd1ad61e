"""Run QUANT again with compilation on: hooks need eager mode, and users serve without it."""

from quantcheck._checks.compiled.records import CompiledRuns
from quantcheck._checks.compiled.rules import failures
from quantcheck._checks.decode.records import DecodeRecord
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.steps import FollowUp, OwnRun
from quantcheck._schema.measurements import Measurements, not_applicable


def follow_up(evidence: Evidence, run: FollowUp) -> Evidence:
    eager = evidence.measured
    if not isinstance(eager, Measurements):
        return evidence
    if why := _why_not(evidence, on_cpu=run.on_cpu):
        return evidence.having(CompiledRuns(quantized=not_applicable(why)))
    if not eager.of(DecodeRecord).runs:
        return evidence.having(CompiledRuns(quantized=eager.checks.get("decode")))
    quantized = run.run_quantized(OwnRun("compiled", "compiled", "compiled"))
    evidence = evidence.having(CompiledRuns(quantized=quantized))
    if not failures(evidence):
        return evidence
    # QUANT fails only when compiled. If the reference does too, the engine is at fault.
    reference = run.run_reference(OwnRun("compiled", "compiled", "reference, compiled"))
    return evidence.having(CompiledRuns(quantized=quantized, reference=reference))


def _why_not(evidence: Evidence, *, on_cpu: bool) -> str | None:
    flags, can_compile = evidence.flags, "compiled" in evidence.capabilities.modes
    if not can_compile or flags.is_on("--enforce-eager") or evidence.manifest is None:
        return "the model is run in eager mode only"
    if on_cpu and "--no-enforce-eager" not in flags.extra:
        return "on a CPU it runs only with `-- --no-enforce-eager`"
    return None
