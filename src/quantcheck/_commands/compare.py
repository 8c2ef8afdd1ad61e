"""compare: run the same prompts through the reference and the quantized model, and judge QUANT."""

import os

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.served import locate_served
from quantcheck._checks.evidence import Evidence
from quantcheck._commands.lint import read_files, target_release, with_damaged_file
from quantcheck._commands.quantized import (
    follow_up,
    halted,
    lint_first,
    measure_quantized,
    rerun_suspects,
)
from quantcheck._commands.references import (
    Reference,
    reference_of,
    require_comparable,
    with_recording,
    with_reference,
)
from quantcheck._commands.settings import resolve_options
from quantcheck._engines.openai import is_url
from quantcheck._errors import DamagedFileError, NoReferenceError
from quantcheck._lint.run import Lint
from quantcheck._options.declared import CompareOptions
from quantcheck._options.gate import Gate
from quantcheck._options.option import takes_options
from quantcheck._prompts.encode import require_room
from quantcheck._recording.manifest import Manifest
from quantcheck._report.json_file import load_baseline
from quantcheck._report.report import Report
from quantcheck._runner.engine_runner import EngineRunner, set_up
from quantcheck._runner.preflight.pairing import require_related


@takes_options(CompareOptions)
def compare(args: CompareOptions) -> Report:
    """Compare a quantized model with its reference. Each is a folder or a Hub id.

    A folder that `record` wrote may stand in for the reference, and a server's URL for the
    quantized model. `model` and `timeout` (seconds for one answer) are for a URL.

    The keywords are the options of `quantcheck compare`, with its engine flags spelled as
    `dtype`, `kv_cache_dtype`, `tensor_parallel_size` and so on. `engine_args` is what follows `--`
    on the command line, and `prompts` may also be a list of rows or a Dataset. One that is left
    out comes from the policy file, if there is one.

    Returns a Report for every verdict, and raises QuantcheckError only where there is none.
    """
    reference_source, source = os.fspath(args.reference), os.fspath(args.quantized)
    if is_url(source):
        from quantcheck._commands.server import compare_server

        return compare_server(args, reference_source, source)
    args.require_unused()
    settings = resolve_options(args, [reference_source, source])
    options, gate = settings.options, settings.gate
    release, baseline = target_release(options), load_baseline(gate.baseline)
    runner = set_up(
        options.engine, progress=options.progress, no_cache=options.no_cache, flags=settings.flags
    )
    # A child process imports the engine while the files are read.
    with runner.prewarmed(settings.flags):
        reference, settings = reference_of(reference_source, runner, settings)
        reference.load_tasks(settings.options)
        located = locate_served(source, settings.flags)
        argv = ["compare", reference_source, source]
        evidence = settings.new_evidence(argv, source, runner.engine)
        evidence = with_reference(evidence, reference, baseline)
        try:
            quantized = read_checkpoint(located)
            require_related(reference.checkpoint, quantized)
            served = reference.served(settings.ref_flags)
            evidence, lint = lint_first(
                evidence, runner, gate, release, quantized, served, reference.shortage
            )
            if evidence.halted:
                evidence = _read_files(evidence, runner, reference, quantized)
            else:
                evidence = _run_both(evidence, runner, reference, quantized, gate, lint)
        except DamagedFileError as error:
            evidence = with_damaged_file(evidence, error)
    return settings.judge_and_save(evidence)


def _run_both(
    evidence: Evidence,
    runner: EngineRunner,
    reference: Reference,
    quantized: Checkpoint,
    gate: Gate,
    lint: Lint,
) -> Evidence:
    """Record the reference or find it in the cache, and measure QUANT against that recording."""
    require_comparable(evidence, reference)
    job = runner.job("compare", quantized, evidence.flags, reference.preset, reference.prompts)
    job.task_requests = reference.tasks.requests if reference.tasks else []
    context = evidence.flags.max_model_len or quantized.context
    try:
        with reference.recording(evidence.flags, context) as recording:
            evidence = with_recording(evidence, reference, recording)
            job.recording, job.reference_folder = recording.folder, reference.checkpoint.folder
            _require_room(recording.manifest, context)
            try:
                evidence = _read_files(evidence, runner, reference, quantized)
                evidence = measure_quantized(evidence, runner, job, lint)
                evidence = follow_up(evidence, runner, job, quantized, reference)
                return rerun_suspects(evidence, runner, job, gate)
            finally:
                recording.require_unchanged()
    except NoReferenceError as error:
        evidence = halted(evidence, runner, lint, str(error))
        return _read_files(evidence, runner, reference, quantized)


def _read_files(
    evidence: Evidence, runner: EngineRunner, reference: Reference, quantized: Checkpoint
) -> Evidence:
    return read_files(
        evidence, quantized, reference.checkpoint, shows_progress=runner.shows_progress
    )


def _require_room(manifest: Manifest, context: int | None) -> None:
    """Refuse a recording whose prompts don't fit QUANT: it may be of a longer context."""
    for prompt, ids in zip(manifest.prompts, manifest.prompt_ids, strict=True):
        new_tokens = manifest.preset.max_new_tokens if prompt.messages else 0
        require_room(prompt, len(ids), new_tokens, context)
