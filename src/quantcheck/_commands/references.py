"""The reference of a comparison, whether it is a checkpoint or a recording."""

from dataclasses import replace
from typing import TypeVar

from quantcheck._checks.evidence import Evidence
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.recorded_reference import RecordedReference, names_a_recording
from quantcheck._commands.run_info import with_prompts, with_run
from quantcheck._commands.settings import Settings
from quantcheck._options.declared import CompareOptions, RepairOptions
from quantcheck._recording.store import Recording
from quantcheck._runner.engine_runner import EngineRunner
from quantcheck._schema.report import Results

Reference = LiveReference | RecordedReference
_Options = TypeVar("_Options", bound=CompareOptions | RepairOptions)


def reference_of(
    source: str, runner: EngineRunner, settings: Settings[_Options], files: tuple[str, ...] = ("",)
) -> tuple[Reference, Settings[_Options]]:
    """Open REF. In a recording, the files whose names start with one of `files` are verified."""
    if not names_a_recording(source):
        return LiveReference(source, runner, settings), settings
    reference = RecordedReference(source, files)
    reference.require_matching(settings.options)
    # A policy's ref-args were for `record`.
    return reference, replace(settings, ref_flags=settings.flags.for_reference())


def with_reference(evidence: Evidence, reference: Reference, baseline: Results | None) -> Evidence:
    evidence = with_prompts(evidence, reference.prompts_source, reference.prompts, reference.preset)
    return replace(with_run(evidence, reference=reference.named), baseline=baseline)


def require_comparable(evidence: Evidence, reference: Reference) -> None:
    """Refuse a baseline of another reference or other prompts, before an engine starts."""
    if evidence.baseline is not None:
        from quantcheck._judge import baseline  # It imports SciPy.

        length = (
            reference.preset.max_new_tokens
            if any(prompt.messages for prompt in reference.prompts)
            else None
        )
        digests = {prompt.digest for prompt in reference.prompts if not prompt.traffic}
        baseline.require_comparable(evidence.baseline, reference.identify(), digests, length)


def with_recording(evidence: Evidence, reference: Reference, recording: Recording) -> Evidence:
    evidence = with_run(
        evidence, reference=reference.identify(), reference_cached=recording.was_cached
    )
    return replace(evidence, manifest=recording.manifest)
