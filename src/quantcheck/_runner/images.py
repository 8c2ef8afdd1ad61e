"""A job's images, processed before its engine starts."""

from pathlib import Path
from typing import Any

from quantcheck._checks.inputs import ProcessedImages
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._prompts.encode import require_room
from quantcheck._prompts.processor import Processor
from quantcheck._recording.manifest import Manifest
from quantcheck._runner.job import Job


def process_images(job: Job, context: int | None) -> ProcessedImages:
    """Process a job's images. A user's that fails is an error, and a built-in one skips a check."""
    processed = _with_own_processor(job)
    for index, why in processed.failed.items():
        if not job.prompts[index].is_builtin:
            raise QuantcheckError(f"{job.prompts[index].origin}: {why}.")
    _fit(processed, job, (context, job.next_context))
    return processed


def process_for_both(
    job: Job, context: int | None, manifest: Manifest
) -> tuple[ProcessedImages, ProcessedImages]:
    """Process the images with QUANT's processor and the reference's. Equal results are shared."""
    own, folder = _with_own_processor(job), job.reference_folder or job.folder
    references = _prepare(job, folder, "the reference's", manifest.picture_settings)
    for processed in (own, references):
        # A prompt that the reference had no room for has no ids.
        processed.prepared = {
            number: images
            for number, images in processed.prepared.items()
            if manifest.prompt_ids[number]
        }
        _fit(processed, job, (context,))
    for index in own.prepared.keys() & references.prepared.keys():
        if own.prepared[index].outputs == references.prepared[index].outputs:
            references.prepared[index] = own.prepared[index]
    return own, references


def _with_own_processor(job: Job) -> ProcessedImages:
    whose = "the reference's" if job.task == "record" else "QUANT's"
    return _prepare(job, job.folder, whose, job.flags.extra_object("--mm-processor-kwargs"))


def _prepare(job: Job, folder: Path, whose: str, settings: dict[str, Any]) -> ProcessedImages:
    """Process the prompts whose number of images the flags allow."""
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
    """Leave out the built-in prompts that are too long to serve. The first counts as failed."""
    first = next((number for number in processed.prepared if job.prompts[number].is_builtin), None)
    for index, images in list(processed.prepared.items()):
        prompt = job.prompts[index]
        try:
            for context in contexts:
                require_room(prompt, len(images.expanded_ids), job.preset.max_new_tokens, context)
        except QuantcheckError as error:
            if not prompt.is_builtin:
                raise
            del processed.prepared[index]
            if index == first:
                processed.failed[index] = str(error).removesuffix(".")
