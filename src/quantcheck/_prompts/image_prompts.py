"""The prompts for a model, once it is known how many images it takes."""

import copy
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._options.presets import Preset
from quantcheck._prompts.images import to_data_url
from quantcheck._prompts.messages import IMAGE_MARK, image_part, unpacked
from quantcheck._prompts.rows import IMAGE, Prompt
from quantcheck._prompts.sources import add_size, with_prose

# Where LLaVA's data sets say that an image goes.
_TAG = "<image>"


def with_image_prompts(
    prompts: list[Prompt], preset: Preset, max_images: float, why: str
) -> list[Prompt]:
    """The prompts with their image columns read, followed by the built-in image prompts.

    `max_images` is the limit for one prompt, and `why` says what sets it.
    """
    prepared, size = [], 0
    for prompt in prompts:
        prepared.append(with_image_column(prompt, has_vision=max_images > 0))
        size = add_size(size, prepared[-1], prompt.origin)
        if (count := len(prepared[-1].images)) > max_images:
            has = "an image" if count == 1 else f"{count} images"
            raise QuantcheckError(f"{prompt.origin} has {has}, and {why}.")
    if max_images < 1:
        return prepared
    from quantcheck._prompts.builtin_images import image_prompts

    builtin = [prompt for prompt in image_prompts(preset) if len(prompt.images) <= max_images]
    # The vision tower is replayed on the first built-in image, and the layers on text.
    builtin = builtin[:1] if any(prompt.images for prompt in prepared) else builtin
    return [
        *(with_prose(prepared, preset) if all(prompt.images for prompt in prepared) else prepared),
        *builtin,
    ]


def with_image_column(prompt: Prompt, *, has_vision: bool) -> Prompt:
    """Move the images of a row's `image` column to their placeholders, or before the question."""
    messages, urls = copy.deepcopy(prompt.messages or []), []
    if prompt.image_column and has_vision:
        cell, folders = prompt.image_column
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            cell = unpacked(cell, "image", prompt.origin)
        listed = cell if isinstance(cell, list | tuple) else [cell]
        urls = [to_data_url(source, prompt.origin, folders) for source in listed]
    for message in messages if urls else ():
        if isinstance(message["content"], str) and _TAG in message["content"]:
            message["content"] = _parts(message["content"])
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    placeholders = [part for parts in lists for part in parts if part == IMAGE_MARK]
    if placeholders and len(placeholders) != len(urls):
        has = f"its image column has {len(urls)}" if has_vision else "images can't be run here"
        raise QuantcheckError(
            f"{prompt.origin}: it has placeholders for {len(placeholders)} images, and {has}."
        )
    if not urls:
        return prompt.model_copy(update={"image_column": None})
    if not placeholders:
        question = next((message for message in messages if message["role"] == "user"), messages[0])
        placeholders, content = [dict(IMAGE_MARK) for _ in urls], question["content"]
        question["content"] = [
            *placeholders,
            *(_parts(content) if isinstance(content, str) else content),
        ]
    for placeholder, url in zip(placeholders, urls, strict=True):
        placeholder |= image_part(url)
    return prompt.model_copy(update={"messages": messages, "kind": IMAGE, "image_column": None})


def _parts(text: str) -> list[dict[str, Any]]:
    """Split a text at its <image> tags into content parts."""
    parts: list[dict[str, Any]] = []
    for piece in map(str.strip, text.split(_TAG)):
        parts += [dict(IMAGE_MARK), *([{"type": "text", "text": piece}] if piece else [])]
    return parts[1:]
