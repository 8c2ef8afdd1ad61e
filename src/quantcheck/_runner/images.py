"""A job's pictures, prepared before its engine starts."""

from pathlib import Path
from typing import Any

from quantcheck._checks.inputs import ProcessedImages
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._prompts.encode import require_room
from quantcheck._prompts.processor import Processor
from quantcheck._recording.manifest import Manifest
from quantcheck._runner.job import Job


def process_images(job: Job, context: int | None) -> ProcessedImages:
    """A user's picture that can't be run is an error. A built-in one only skips a check."""
    processed = _by_its_own(job)
    for index, why in processed.failed.items():
        if not job.prompts[index].is_builtin:
            raise QuantcheckError(f"{job.prompts[index].origin}: {why}.")
    _fit(processed, job, (context, job.next_context))
    return processed


def process_for_both(
    job: Job, context: int | None, manifest: Manifest
) -> tuple[ProcessedImages, ProcessedImages]:
    """By QUANT's processor, and by the reference's. They share what came out the same."""
    own, folder = _by_its_own(job), job.reference_folder or job.folder
    theirs = _prepare(job, folder, "the reference's", manifest.picture_settings)
    for processed in (own, theirs):
        # A prompt that the reference had no room for has no ids.
        processed.prepared = {
            n: it for n, it in processed.prepared.items() if manifest.prompt_ids[n]
        }
        _fit(processed, job, (context,))
    for index in own.prepared.keys() & theirs.prepared.keys():
        if own.prepared[index].made == theirs.prepared[index].made:
            theirs.prepared[index] = own.prepared[index]
    return own, theirs


def _by_its_own(job: Job) -> ProcessedImages:
    whose = "the reference's" if job.task == "record" else "QUANT's"
    return _prepare(job, job.folder, whose, job.flags.extra_object("--mm-processor-kwargs"))


def _prepare(job: Job, folder: Path, whose: str, settings: dict[str, Any]) -> ProcessedImages:
    """Those that the flags allow."""
    processed, processor, tiles = ProcessedImages(), None, job.preset.tiles_pictures
    for index, prompt in enumerate(job.prompts):
        if 0 < len(prompt.images) <= job.flags.max_images:
            try:
                processor = processor or Processor.load(
                    folder,
                    settings,
                    trusts_code=job.flags.trusts_code,
                    tiles=tiles,
                    flags=job.flags,
                )
                processed.prepared[index] = processor.prepare(prompt)
            except UnmeasurableError as error:
                processed.failed[index] = f"{whose} processor {error}"
    return processed


def _fit(processed: ProcessedImages, job: Job, contexts: tuple[int | None, ...]) -> None:
    """A built-in prompt that a server would refuse as too long is left out, but for the first."""
    first = next((n for n in processed.prepared if job.prompts[n].is_builtin), None)
    for index, it in list(processed.prepared.items()):
        prompt = job.prompts[index]
        try:
            for context in contexts:
                require_room(prompt, len(it.filled_ids), job.preset.max_new_tokens, context)
        except QuantcheckError as error:
            if not prompt.is_builtin:
                raise
            del processed.prepared[index]
            if index == first:
                processed.failed[index] = str(error).removesuffix(".")
