"""The steps that put QUANT in an engine. Each gives the evidence back with more in it."""

from collections.abc import Callable
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._diagnosis import compiled
from quantcheck._diagnosis.engine import FELL_BACK
from quantcheck._diagnosis.evidence import Evidence
from quantcheck._diagnosis.linted import is_certain_crash
from quantcheck._diagnosis.reruns import next_remedy
from quantcheck._lint.problems import Target
from quantcheck._lint.run import Lint, Linted, LintJob
from quantcheck._measure.job import EngineFailedError, Job, speculating
from quantcheck._options.gate import Gate
from quantcheck._preflight import memory
from quantcheck._preflight.flags import require_usable
from quantcheck._recording.store import Recording
from quantcheck._schema.measurements import Crash, Measurements, not_applicable
from quantcheck._schema.problems import Release
from quantcheck._workflows.bench import Bench
from quantcheck._workflows.beside import beside
from quantcheck._workflows.linting import finished
from quantcheck._workflows.live_reference import LiveReference
from quantcheck._workflows.references import Reference
from quantcheck._workflows.settings import identity, noting

_CERTAIN_CRASH = "lint found a certain crash. To run it anyway, waive that finding with --allow"


def lint_first(
    evidence: Evidence,
    bench: Bench,
    gate: Gate,
    release: Release,
    quantized: Checkpoint,
    reference: Checkpoint | None = None,
    shortage: str | None = None,
) -> tuple[Evidence, Lint]:
    """The headers halt the run if no engine should start. `shortage` is the reference's."""
    flags = evidence.flags
    require_usable(flags, bench.engine, quantized, on_cpu=bench.on_cpu)
    shortage = shortage or memory.shortage(quantized, flags, bench.engine, bench.hardware)
    target = Target(release, not bench.on_cpu, flags)
    lint = Lint(LintJob(quantized, reference, target, hashes=bench.hashes))
    evidence = replace(noting(evidence, quantized=identity(quantized, flags)), halted=shortage)
    if not shortage and is_certain_crash(lint.of_headers, gate):
        return halted(evidence, bench, lint, _CERTAIN_CRASH), lint
    return replace(evidence, linted=lint.of_headers), lint


def halted(evidence: Evidence, bench: Bench, lint: Lint, why: str) -> Evidence:
    """QUANT's engine won't start, so its values are read now."""
    return replace(evidence, linted=finished(lint, bench.shows_progress), halted=why)


def examine(evidence: Evidence, bench: Bench, job: Job, gate: Gate, lint: Lint) -> Evidence:
    """QUANT's files are scanned and hashed beside its engine, whose load reads the same pages."""
    quantized = lint.job.quantized

    def read(on_progress: Callable[[float], None]) -> tuple[Linted, dict[str, str]]:
        return lint.whole(on_progress), bench.hashes.by_name(quantized, lambda _: on_progress(1))

    with beside(read, "quantized", shows_progress=bench.shows_progress) as reading:
        evidence = _measure(evidence, bench, job)
        linted, files = reading()
    evidence = noting(evidence, quantized=identity(quantized, job.flags, files))
    return _speculate(_rerun(replace(evidence, linted=linted), bench, job, gate), bench, job)


def with_compiled_reference(evidence: Evidence, ref: Reference, recording: Recording) -> Evidence:
    """If QUANT fails only when compiled, find out whether the reference does too."""
    if not (isinstance(ref, LiveReference) and compiled.failures(evidence)):
        return evidence
    return replace(evidence, compiled_reference=ref.compiled(recording))


def _measure(evidence: Evidence, bench: Bench, job: Job) -> Evidence:
    measured, extra = _attempt(bench, "quantized", job), job.flags.extra
    evidence = replace(evidence, measured=measured)
    if isinstance(measured, Crash):
        return evidence
    evidence = replace(evidence, problems=(FELL_BACK,) * bench.fell_back)
    # Hooks need eager mode, and users serve without it.
    if bench.engine != "vllm" or job.flags.is_on("--enforce-eager") or job.recording is None:
        return replace(evidence, compiled=not_applicable("the model is run in eager mode only"))
    if bench.on_cpu and "--no-enforce-eager" not in extra:
        why = "on a CPU it runs only with `-- --no-enforce-eager`"
        return replace(evidence, compiled=not_applicable(why))
    if not measured.decode:
        return replace(evidence, compiled=measured.checks.get("decode"))
    job = job.model_copy(update={"task": "compiled"})
    return replace(evidence, compiled=_attempt(bench, "compiled", job))


def _speculate(evidence: Evidence, bench: Bench, job: Job) -> Evidence:
    """In an engine of its own, since the instruments need every position run once."""
    is_asked = job.flags.speculation and bench.engine == "vllm"
    if not (is_asked and isinstance(evidence.measured, Measurements)):
        return evidence
    return replace(evidence, speculated=_attempt(bench, "speculating", speculating(job)))


def _rerun(evidence: Evidence, bench: Bench, job: Job, gate: Gate) -> Evidence:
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
