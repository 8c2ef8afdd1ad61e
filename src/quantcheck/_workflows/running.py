"""The steps that put QUANT in an engine. Each gives the evidence back with more in it."""

from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._diagnosis.engine import FELL_BACK
from quantcheck._diagnosis.evidence import Evidence
from quantcheck._diagnosis.linted import is_certain_crash
from quantcheck._diagnosis.reruns import next_remedy
from quantcheck._lint.problems import Target
from quantcheck._lint.run import LintJob
from quantcheck._measure.job import EngineFailedError, Job, speculating
from quantcheck._options.gate import Gate
from quantcheck._preflight import memory
from quantcheck._preflight.flags import require_usable
from quantcheck._schema.measurements import Crash, Measurements, not_applicable
from quantcheck._schema.problems import Release
from quantcheck._workflows.bench import Bench
from quantcheck._workflows.linting import linted

_CERTAIN_CRASH = "lint found a certain crash. To run it anyway, waive that finding with --allow"


def lint_first(
    evidence: Evidence,
    bench: Bench,
    gate: Gate,
    release: Release,
    quantized: Checkpoint,
    reference: Checkpoint | None = None,
    shortage: str | None = None,
) -> Evidence:
    """It halts the run if no engine should start. `shortage` is the reference's."""
    flags = evidence.flags
    require_usable(flags, bench.engine, quantized, on_cpu=bench.on_cpu)
    shortage = shortage or memory.shortage(quantized, flags, bench.engine, bench.hardware)
    target = Target(release, not bench.on_cpu, flags)
    job = LintJob(quantized, reference, target, bool(shortage), hashes=bench.hashes)
    evidence = linted(evidence, job, progress=bench.shows_progress)
    is_doomed = evidence.linted and is_certain_crash(evidence.linted, gate)
    return replace(evidence, halted=shortage or (_CERTAIN_CRASH if is_doomed else None))


def measure(evidence: Evidence, bench: Bench, job: Job) -> Evidence:
    measured, extra = _attempt(bench, "quantized", job), job.flags.extra
    evidence = replace(evidence, measured=measured)
    if isinstance(measured, Crash):
        return evidence
    evidence = replace(evidence, problems=(FELL_BACK,) * bench.fell_back)
    # Hooks need eager mode, and users serve without it.
    if bench.engine != "vllm" or "--enforce-eager" in extra or job.recording is None:
        return replace(evidence, compiled=not_applicable("the model is run in eager mode only"))
    if bench.on_cpu and "--no-enforce-eager" not in extra:
        why = "on a CPU it runs only with `-- --no-enforce-eager`"
        return replace(evidence, compiled=not_applicable(why))
    if not measured.decode:
        return replace(evidence, compiled=measured.checks.get("decode"))
    compiled = job.model_copy(update={"task": "compiled"})
    return replace(evidence, compiled=_attempt(bench, "compiled", compiled))


def speculate(evidence: Evidence, bench: Bench, job: Job) -> Evidence:
    """In an engine of its own, since the instruments need every position run once."""
    is_asked = job.flags.speculation and bench.engine == "vllm"
    if not (is_asked and isinstance(evidence.measured, Measurements)):
        return evidence
    return replace(evidence, speculated=_attempt(bench, "speculating", speculating(job)))


def rerun(evidence: Evidence, bench: Bench, job: Job, gate: Gate) -> Evidence:
    """Without each flag that the judge suspects."""
    while remedy := next_remedy(evidence, gate):
        again = job.model_copy(update={"flags": remedy.flags, "failed_flags": job.flags})
        run = _attempt(bench, f"rerun to test the {remedy.suspect}", again)
        evidence = replace(evidence, reruns=(*evidence.reruns, (remedy, run)))
    return evidence


def _attempt(bench: Bench, title: str, job: Job) -> Measurements | Crash:
    try:
        return bench.run(title, job)
    except EngineFailedError as failure:
        return failure.crash
