"""record: the reference's side of a comparison, in a folder that then replaces it."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.locate import is_recording
from quantcheck._checkpoint.served import as_served, copy_flagged_files
from quantcheck._checkpoint.weightless import write_weightless
from quantcheck._checks import registry
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.references import with_recording
from quantcheck._commands.run_info import with_prompts, with_run
from quantcheck._commands.settings import resolve_options
from quantcheck._errors import NoReferenceError
from quantcheck._options.declared import RecordOptions, outputs_of
from quantcheck._options.option import takes_options
from quantcheck._outputs import out_folder
from quantcheck._progress import showing_progress
from quantcheck._recording.export import export, require_replaceable
from quantcheck._recording.manifest import Manifest
from quantcheck._report.report import Report
from quantcheck._report.text import size
from quantcheck._runner.engine_runner import set_up
from quantcheck._schema.problems import Problem


@takes_options(RecordOptions)
def record(args: RecordOptions) -> Report:
    """Run the reference once, and store its side in the folder `out`.

    That folder can then replace the reference in `compare` and `lint`, on any machine. The
    keywords are as for `compare`, and here every engine flag is for the reference.
    """
    source, name = os.fspath(args.reference), os.fspath(args.out)
    folder = out_folder(name, outputs_of(args))
    require_replaceable(folder, is_marked=is_recording(folder))
    settings = resolve_options(args, [source])
    options = settings.options
    runner = set_up(
        options.engine,
        progress=options.progress,
        no_cache=options.no_cache,
        flags=settings.ref_flags,
    )
    reference = LiveReference(source, runner, settings)
    reference.load_tasks(options)
    evidence = settings.new_evidence(["record", source, "--out", name], name, runner.engine)
    evidence = with_prompts(evidence, reference.prompts_source, reference.prompts, reference.preset)
    evidence = with_run(evidence, reference=reference.named)
    try:
        with reference.recording() as recording:
            evidence = with_recording(evidence, reference, recording)
            described = {
                "reference": evidence.run.reference,
                "prompts_source": reference.prompts_source,
            }
            manifest = recording.manifest.model_copy(update=described)
            served = as_served(reference.checkpoint, settings.ref_flags)
            stored = export(
                recording.folder,
                manifest,
                folder,
                partial(_write_reference_files, served, shows_progress=options.progress),
            )
    except NoReferenceError as error:
        return settings.judge_and_save(replace(evidence, halted=str(error)))
    info = manifest.engine.model_dump(include={"version", "device", "dtype", "kernels"})
    evidence = with_run(evidence, engine=manifest.engine.name, **info)
    notice = _stored_notice(name, manifest, stored)
    return settings.judge_and_save(replace(evidence, manifest=manifest, problems=(notice,)))


def _stored_notice(name: str, manifest: Manifest, stored: int) -> Problem:
    sequences = [*manifest.sequences, *manifest.picture_sequences]
    tokens = sum(sequence.scored for sequence in sequences)
    message = (
        f"{name} holds {tokens:,} scored tokens in {size(stored)}. Give it to `compare` or `lint` "
        "in place of the reference."
    )
    return Problem(
        "recorded", message, "", severity="info", evidence={"tokens": tokens, "bytes": stored}
    )


def _write_reference_files(checkpoint: Checkpoint, folder: Path, *, shows_progress: bool) -> None:
    """Write what `compare` and `lint` read of the reference's files, without its weights."""
    write_weightless(checkpoint, folder)
    copy_flagged_files(checkpoint, folder)
    with showing_progress("reference", enabled=shows_progress) as update:
        for step in registry.in_dependency_order("workflow", "export"):
            step(checkpoint, folder, partial(update, "sketching the weights"))
