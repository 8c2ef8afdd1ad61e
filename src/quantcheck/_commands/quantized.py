"""The steps that `compare` and `smoke` take on QUANT. Each returns the evidence, added to."""

from collections.abc import Callable
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checks import registry
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.steps import FollowUp, OwnRun
from quantcheck._commands.background import in_background
from quantcheck._commands.lint import finish_lint
from quantcheck._commands.live_reference import job_for
from quantcheck._commands.references import Reference
from quantcheck._commands.run_info import describe_model, with_run
from quantcheck._judge.linted import is_certain_crash
from quantcheck._judge.notices import FELL_BACK
from quantcheck._judge.reruns import next_rerun
from quantcheck._lint.problems import Target
from quantcheck._lint.records import Linted
from quantcheck._lint.run import Lint, LintJob
from quantcheck._options.gate import Gate
from quantcheck._runner.engine_runner import EngineRunner
from quantcheck._runner.job import EngineFailedError, Job
from quantcheck._runner.preflight import memory
from quantcheck._runner.preflight.flags import require_usable
from quantcheck._schema.measurements import Crash, Measurements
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
    """Lint the headers, and halt the run if no engine should start.

    `shortage` says why the reference does not fit in memory, if it doesn't.
    """
    flags = evidence.flags
    require_usable(flags, runner.engine, quantized)
    shortage = shortage or memory.shortage(quantized, flags, runner.engine, runner.hardware)
    target = Target(release, not runner.on_cpu, flags)
    lint = Lint(LintJob(quantized, reference, target, hashes=runner.hashes))
    evidence = replace(
        with_run(evidence, quantized=describe_model(quantized, flags)), halted=shortage
    )
    if not shortage and is_certain_crash(lint.of_headers, gate):
        return halted(evidence, runner, lint, _CERTAIN_CRASH), lint
    return replace(evidence, linted=lint.of_headers), lint


def halted(evidence: Evidence, runner: EngineRunner, lint: Lint, why: str) -> Evidence:
    """End a run in which QUANT's engine won't start. Lint still scans its values."""
    return replace(evidence, linted=finish_lint(lint, runner.shows_progress), halted=why)


def measure_quantized(evidence: Evidence, runner: EngineRunner, job: Job, lint: Lint) -> Evidence:
    """Run QUANT in eager mode. Its files are scanned and hashed while the engine loads them too."""
    quantized = lint.job.quantized

    def read(on_progress: Callable[[float], None]) -> tuple[Linted, dict[str, str]]:
        return lint.with_values(on_progress), runner.hashes.by_name(
            quantized, lambda _: on_progress(1)
        )

    with in_background(read, "quantized", shows_progress=runner.shows_progress) as reading:
        measured = _attempt(runner, "quantized", job)
        linted, files = reading()
    evidence = with_run(evidence, quantized=describe_model(quantized, job.flags, files))
    if runner.fell_back and not isinstance(measured, Crash):
        evidence = replace(evidence, problems=(FELL_BACK,))
    return replace(evidence, measured=measured, linted=linted)


def follow_up(
    evidence: Evidence,
    runner: EngineRunner,
    job: Job,
    quantized: Checkpoint,
    reference: Reference | None = None,
) -> Evidence:
    """Let each check add what the eager run can't give: a run of its own, or the files."""

    def run_reference(own: OwnRun) -> Measurements | Crash | None:
        return reference.run_alone(own, job.recording) if reference else None

    run = FollowUp(
        on_cpu=runner.on_cpu,
        preset=job.preset,
        hashes=runner.hashes,
        quantized=quantized,
        run_quantized=lambda own: _attempt(runner, own.title, job_for(own, job)),
        reference=reference.checkpoint if reference else None,
        run_reference=run_reference,
        tasks=reference.tasks if reference else None,
    )
    for step in registry.in_dependency_order("workflow", "follow_up"):
        evidence = step(evidence, run)
    return evidence


def rerun_suspects(evidence: Evidence, runner: EngineRunner, job: Job, gate: Gate) -> Evidence:
    """Rerun without each suspect setting: float16, the KV-cache dtype, extra flags."""
    while rerun := next_rerun(evidence, gate):
        again = job.model_copy(
            update={"flags": rerun.flags, "failed_flags": job.flags, "task_requests": []}
        )
        measured = _attempt(runner, f"rerun to test the {rerun.suspect}", again)
        evidence = replace(evidence, reruns=(*evidence.reruns, (rerun, measured)))
    return evidence


def _attempt(runner: EngineRunner, title: str, job: Job) -> Measurements | Crash:
    try:
        return runner.run(title, job)
    except EngineFailedError as failure:
        return failure.crash
