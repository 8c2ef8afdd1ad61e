"""The processor's files: whether they load, take an image, and mean what the reference's do."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from quantcheck._checkpoint.auxiliary import VISION, has_vision
from quantcheck._checkpoint.files import (
    Checkpoint,
    has_processor,
)
from quantcheck._checkpoint.model_settings import changed_settings
from quantcheck._errors import DamagedFileError, UnmeasurableError, blaming_the_reference
from quantcheck._lint.meta_model import quietly
from quantcheck._lint.module_map import ModuleMap
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.images import encoded
from quantcheck._prompts.messages import image_part
from quantcheck._prompts.processor import ProcessedPrompt, Processor
from quantcheck._prompts.rows import IMAGE, Prompt
from quantcheck._schema.measurements import Checks, skipped
from quantcheck._schema.problems import Problem
from quantcheck._wording import some

_COPY = (
    "Copy the processor's files from the reference: preprocessor_config.json, "
    "processor_config.json and the chat template."
)
# Between them, these meet a processor's least and greatest size.
_SIZES = ((40, 56), (3840, 2160))


def processor_problems(
    module_map: ModuleMap, reference: Checkpoint | None, flags: EngineFlags, checks: Checks
) -> Iterator[Problem]:
    quantized = module_map.checkpoint
    if not (
        has_vision(quantized.config) and VISION in module_map.auxiliary_parts and flags.max_images
    ):
        return
    with blaming_the_reference():
        if reference and not has_processor(reference):
            return
    try:
        if has_processor(quantized):
            with quietly():
                yield from list(_sample_problems(quantized, reference, flags, checks))
        elif reference or "auto_map" not in quantized.config:
            # For a model with code of its own, vLLM may have a processor that needs no files.
            message = "It takes images, and has no files for a processor, so vLLM won't start."
            yield Problem("damaged-file", message, _COPY, effect="crash")
    except DamagedFileError as error:
        yield Problem("damaged-file", str(error), _COPY, effect="crash")


def _sample_problems(
    quantized: Checkpoint, reference: Checkpoint | None, flags: EngineFlags, checks: Checks
) -> Iterator[Problem]:
    """Run each processor on a sample image, and compare the results."""

    def load(checkpoint: Checkpoint) -> Processor:
        return Processor.load(checkpoint.folder, {}, trusts_code=flags.trusts_code, flags=flags)

    check, theirs, before = "lint-reference" if reference else "lint-format", None, None
    try:
        if reference:
            before = (theirs := load(reference)).prepare(_sample(_SIZES[0]))
    except UnmeasurableError as error:
        checks[check] = skipped(f"the reference's processor {error}")
        return
    ours = None
    try:
        after = (ours := load(quantized)).prepare(_sample(_SIZES[0]))
    except UnmeasurableError as error:
        cause = error.__cause__
        if not reference and (isinstance(cause, ImportError) or "remote_code" in str(cause)):
            checks[check] = skipped(f"its processor {error}")
        elif ours is None:
            yield Problem("damaged-file", f"Its processor {error}.", _COPY, effect="likely-crash")
        else:
            message = f"With its chat template, QUANT's processor {error}."
            yield Problem("prompt-drift", message, _COPY)
        return
    if theirs and before:
        yield from _drift(before, after)


def _drift(before: ProcessedPrompt, after: ProcessedPrompt) -> Iterator[Problem]:
    changed = changed_settings(_settings(before.processor), _settings(after.processor))
    if changed and before.digests == after.digests:
        with suppress(UnmeasurableError):
            before, after = (
                prompt.processor.prepare(_sample(_SIZES[1])) for prompt in (before, after)
            )
    if before.digests != after.digests:
        listed = some(
            f"{key} from {sides['reference']!s:.60} to {sides['quantized']!s:.60}"
            for key, sides in changed.items()
        )
        message = f"QUANT's processor makes other pixels of an image: {listed or 'it is another'}."
        yield Problem("prompt-drift", message, _COPY, evidence={"settings": changed})
    elif before.expanded_ids != after.expanded_ids:
        message = "QUANT's processor or chat template gives a prompt with an image other tokens."
        yield Problem("prompt-drift", message, _COPY)


def _settings(processor: Processor) -> dict[str, Any]:
    """The image processor's settings, as transformers reads them."""
    found = json.loads(processor.loaded.image_processor.to_json_string())
    return {key: value for key, value in found.items() if key != "processor_class"}


def _sample(size: tuple[int, int]) -> Prompt:
    from quantcheck._prompts.builtin_images import shapes

    content = [image_part(encoded(shapes().resize(size))), {"type": "text", "text": "And this?"}]
    return Prompt(kind=IMAGE, messages=[{"role": "user", "content": content}])
