"""compare: the same prompts through the reference and the quantized model."""

import os
from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint, read_checkpoint
from quantcheck._checkpoint.hashes import Hashes
from quantcheck._checkpoint.served import locate_served
from quantcheck._checks.coverage import rules as coverage
from quantcheck._checks.evidence import Evidence
from quantcheck._commands.lint import damaged, release_at_hand
from quantcheck._commands.quantized import (
    halted,
    lint_first,
    measure_quantized,
    with_compiled_reference,
)
from quantcheck._commands.references import (
    Reference,
    opening,
    recorded,
    reference_of,
    require_comparable,
)
from quantcheck._commands.settings import resolve_options
from quantcheck._engines.openai import is_url
from quantcheck._errors import DamagedFileError, NoReferenceError
from quantcheck._judge import reruns
from quantcheck._lint.drift.sketches import paired
from quantcheck._lint.run import Lint
from quantcheck._options.declared import CompareOptions
from quantcheck._options.gate import Gate
from quantcheck._options.option import takes
from quantcheck._prompts.encode import require_room
from quantcheck._recording.manifest import Manifest
from quantcheck._report.report import Report, load_baseline
from quantcheck._runner.engine_runner import EngineRunner, set_up
from quantcheck._runner.preflight.pairing import require_related


@takes(CompareOptions)
def compare(given: CompareOptions) -> Report:
    """Compare a quantized model with its reference. Each is a folder or a Hub id.

    A folder that `record` wrote may stand in for the reference, and a server's URL for the
    quantized model. `model` and `timeout` (seconds for one answer) are for a URL.

    The keywords are the options of `quantcheck compare`, with its engine flags spelled as
    `dtype`, `kv_cache_dtype`, `tensor_parallel_size` and so on. `engine_args` is what follows `--`
    on the command line, and `prompts` may also be a list of rows or a Dataset. One that is left
    out comes from the policy file, if there is one.

    Returns a Report for every verdict, and raises QuantcheckError only where there is none.
    """
    models = [os.fspath(given.reference), os.fspath(given.quantized)]
    if is_url(models[1]):
        from quantcheck._commands.server import compare_server

        return compare_server(given, *models)
    given.require_unused()
    settings = resolve_options(given, models)
    chosen, gate = settings.chosen, settings.gate
    release, baseline = release_at_hand(chosen), load_baseline(gate.baseline)
    runner = set_up(
        chosen.engine, progress=chosen.progress, no_cache=chosen.no_cache, flags=settings.flags
    )
    with runner.prewarmed(settings.flags):
        ref, settings = reference_of(models[0], runner, settings)
        place = locate_served(models[1], settings.flags)
        evidence = opening(
            settings.opening(["compare", *models], models[1], runner.engine), ref, baseline
        )
        try:
            quant = read_checkpoint(place)
            require_related(ref.checkpoint, quant)
            reference = ref.served(settings.ref_flags)
            evidence, lint = lint_first(
                evidence, runner, gate, release, quant, reference, ref.shortage
            )
            if not evidence.halted:
                evidence = _run(evidence, runner, ref, quant, gate, lint)
        except DamagedFileError as error:
            evidence = damaged(evidence, error)
    return settings.report(evidence)


def _run(
    evidence: Evidence,
    runner: EngineRunner,
    ref: Reference,
    quant: Checkpoint,
    gate: Gate,
    lint: Lint,
) -> Evidence:
    """Record, measure, and run again."""
    flags = evidence.flags
    require_comparable(evidence, ref)
    job = runner.job("compare", quant, flags, ref.preset, ref.prompts)
    context = flags.max_model_len or quant.context
    try:
        with ref.recording(flags, context) as recording:
            evidence = recorded(evidence, ref, recording)
            job.recording, job.reference_folder = recording.folder, ref.checkpoint.folder
            _require_room(recording.manifest, context)
            try:
                evidence = measure_quantized(evidence, runner, job, gate, lint)
                evidence = with_compiled_reference(evidence, ref, recording)
            finally:
                recording.require_unchanged()
    except NoReferenceError as error:
        return halted(evidence, runner, lint, str(error))
    return _compare_the_rest(evidence, quant, ref.checkpoint, runner.hashes)


def _require_room(manifest: Manifest, context: int | None) -> None:
    """A recording may have been made for a QUANT with a longer context."""
    for prompt, ids in zip(manifest.prompts, manifest.prompt_ids, strict=True):
        new_tokens = manifest.preset.max_new_tokens if prompt.messages else 0
        require_room(prompt, len(ids), new_tokens, context)


def _compare_the_rest(
    evidence: Evidence, quantized: Checkpoint, reference: Checkpoint, hashes: Hashes
) -> Evidence:
    """The tensors that the engine's run says nothing of, from the files."""
    diagnosis = reruns.concluded(evidence)
    names = coverage.unmeasured(diagnosis) if diagnosis else []
    with paired(quantized, reference, hashes) as pairing:
        same = [name for name in names if pairing.is_unchanged(name, quantized.tensors[name])]
        # Where rows were added, nothing says which are the reference's.
        changes = {
            it: pairing.change(it, quantized.tensors[it])
            for it in sorted({*names} - {*same})
            if pairing.has_same_shape(it, quantized.tensors[it])
        }
    changed = {name: it for name, it in changes.items() if it is not None}
    return replace(evidence, unchanged=tuple(same), changed=changed)
