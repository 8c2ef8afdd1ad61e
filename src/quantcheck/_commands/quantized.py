"""The steps that put QUANT in an engine. Each gives the evidence back with more in it."""

from collections.abc import Callable
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checks.compiled import rules as compiled
from quantcheck._checks.crashes import FELL_BACK
from quantcheck._checks.evidence import Evidence
from quantcheck._commands.background import beside
from quantcheck._commands.lint import finished
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.references import Reference
from quantcheck._commands.settings import identity, noting
from quantcheck._judge.linted import is_certain_crash
from quantcheck._judge.reruns import next_rerun
from quantcheck._lint.problems import Target
from quantcheck._lint.records import Linted
from quantcheck._lint.run import Lint, LintJob
from quantcheck._options.gate import Gate
from quantcheck._recording.store import Recording
from quantcheck._runner.engine_runner import EngineRunner
from quantcheck._runner.job import EngineFailedError, Job, speculating
from quantcheck._runner.preflight import memory
from quantcheck._runner.preflight.flags import require_usable
from quantcheck._schema.measurements import Crash, Measurements, not_applicable
from quantcheck._schema.problems import Release

_CERTAIN_CRASH = "lint found a certain crash. To run it anyway, waive that finding with --allow"


def lint_first(
    evidence: Evidence,
    runner: EngineRunner,
    gate: Gate,
    release: Release,
    quantized: Checkpoint,
    reference: Checkpoint | None = None,
    shortage: str | None = None,
) -> tuple[Evidence, Lint]:
    """The headers halt the run if no engine should start. `shortage` is the reference's."""
    flags = evidence.flags
    require_usable(flags, runner.engine, quantized, on_cpu=runner.on_cpu)
    shortage = shortage or memory.shortage(quantized, flags, runner.engine, runner.hardware)
    target = Target(release, not runner.on_cpu, flags)
    lint = Lint(LintJob(quantized, reference, target, hashes=runner.hashes))
    evidence = replace(noting(evidence, quantized=identity(quantized, flags)), halted=shortage)
    if not shortage and is_certain_crash(lint.of_headers, gate):
        return halted(evidence, runner, lint, _CERTAIN_CRASH), lint
    return replace(evidence, linted=lint.of_headers), lint


def halted(evidence: Evidence, runner: EngineRunner, lint: Lint, why: str) -> Evidence:
    """QUANT's engine won't start, so its values are read now."""
    return replace(evidence, linted=finished(lint, runner.shows_progress), halted=why)


def measure_quantized(
    evidence: Evidence, runner: EngineRunner, job: Job, gate: Gate, lint: Lint
) -> Evidence:
    """QUANT's files are scanned and hashed beside its engine, whose load reads the same pages."""
    quantized = lint.job.quantized

    def read(on_progress: Callable[[float], None]) -> tuple[Linted, dict[str, str]]:
        return lint.whole(on_progress), runner.hashes.by_name(quantized, lambda _: on_progress(1))

    with beside(read, "quantized", shows_progress=runner.shows_progress) as reading:
        evidence = _measure(evidence, runner, job)
        linted, files = reading()
    evidence = noting(evidence, quantized=identity(quantized, job.flags, files))
    return _speculate(_rerun(replace(evidence, linted=linted), runner, job, gate), runner, job)


def with_compiled_reference(evidence: Evidence, ref: Reference, recording: Recording) -> Evidence:
    """If QUANT fails only when compiled, find out whether the reference does too."""
    if not (isinstance(ref, LiveReference) and compiled.failures(evidence)):
        return evidence
    return replace(evidence, compiled_reference=ref.compiled(recording))


def _measure(evidence: Evidence, runner: EngineRunner, job: Job) -> Evidence:
    measured, extra = _attempt(runner, "quantized", job), job.flags.extra
    evidence = replace(evidence, measured=measured)
    if isinstance(measured, Crash):
        return evidence
    evidence = replace(evidence, problems=(FELL_BACK,) * runner.fell_back)
    # Hooks need eager mode, and users serve without it.
    if runner.engine != "vllm" or job.flags.is_on("--enforce-eager") or job.recording is None:
        return replace(evidence, compiled=not_applicable("the model is run in eager mode only"))
    if runner.on_cpu and "--no-enforce-eager" not in extra:
        why = "on a CPU it runs only with `-- --no-enforce-eager`"
        return replace(evidence, compiled=not_applicable(why))
    if not measured.decode:
        return replace(evidence, compiled=measured.checks.get("decode"))
    job = job.model_copy(update={"task": "check", "check": "compiled", "mode": "compiled"})
    return replace(evidence, compiled=_attempt(runner, "compiled", job))


def _speculate(evidence: Evidence, runner: EngineRunner, job: Job) -> Evidence:
    """In an engine of its own, since the instruments need every position run once."""
    is_asked = job.flags.speculation and runner.engine == "vllm"
    if not (is_asked and isinstance(evidence.measured, Measurements)):
        return evidence
    return replace(evidence, speculated=_attempt(runner, "speculating", speculating(job)))


def _rerun(evidence: Evidence, runner: EngineRunner, job: Job, gate: Gate) -> Evidence:
    """Without each flag that the judge suspects."""
    while remedy := next_rerun(evidence, gate):
        again = job.model_copy(update={"flags": remedy.flags, "failed_flags": job.flags})
        run = _attempt(runner, f"rerun to test the {remedy.suspect}", again)
        evidence = replace(evidence, reruns=(*evidence.reruns, (remedy, run)))
    return evidence


def _attempt(runner: EngineRunner, title: str, job: Job) -> Measurements | Crash:
    try:
        return runner.run(title, job)
    except EngineFailedError as failure:
        return failure.crash
