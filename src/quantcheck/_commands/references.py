"""The reference of a comparison, whether its weights are here or a recording stands in."""

from dataclasses import replace
from typing import TypeVar

from quantcheck._checks.evidence import Evidence
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.recorded_reference import RecordedReference, names_a_recording
from quantcheck._commands.settings import Settings, asking, noting
from quantcheck._options.declared import CompareOptions, RepairOptions
from quantcheck._recording.store import Recording
from quantcheck._runner.engine_runner import EngineRunner
from quantcheck._schema.report import Results

Reference = LiveReference | RecordedReference
_Options = TypeVar("_Options", bound=CompareOptions | RepairOptions)


def reference_of(
    source: str, runner: EngineRunner, settings: Settings[_Options], files: tuple[str, ...] = ("",)
) -> tuple[Reference, Settings[_Options]]:
    """Of a recording, the files whose names start with one of `files` are checked."""
    if not names_a_recording(source):
        return LiveReference(source, runner, settings), settings
    recorded = RecordedReference(source, files)
    recorded.require_matching(settings.chosen)
    # A policy's ref-args were for `record`.
    return recorded, replace(settings, ref_flags=settings.flags.for_reference())


def with_reference(evidence: Evidence, ref: Reference, baseline: Results | None) -> Evidence:
    evidence = asking(evidence, ref.prompts_source, ref.prompts, ref.preset)
    return replace(noting(evidence, reference=ref.named), baseline=baseline)


def require_comparable(evidence: Evidence, ref: Reference) -> None:
    """A baseline of another reference or other prompts is refused before an engine starts."""
    if evidence.baseline is not None:
        from quantcheck._judge import baseline  # It imports SciPy.

        length = ref.preset.max_new_tokens if any(it.messages for it in ref.prompts) else None
        digests = {it.digest for it in ref.prompts}
        baseline.require_comparable(evidence.baseline, ref.identify(), digests, length)


def recorded(evidence: Evidence, ref: Reference, recording: Recording) -> Evidence:
    evidence = noting(evidence, reference=ref.identify(), reference_cached=recording.was_cached)
    return replace(evidence, manifest=recording.manifest)
