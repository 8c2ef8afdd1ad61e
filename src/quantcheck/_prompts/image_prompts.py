"""The prompts for a model, once it is known how many pictures it takes."""

import copy
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._options.presets import Preset
from quantcheck._prompts.images import carried
from quantcheck._prompts.messages import IMAGE_MARK, image_part, unpacked
from quantcheck._prompts.rows import IMAGE, Prompt
from quantcheck._prompts.sources import grown, with_prose

# Where LLaVA's data sets say that a picture goes.
_TAG = "<image>"


def with_image_prompts(
    prompts: list[Prompt], preset: Preset, most: float, why: str
) -> list[Prompt]:
    """With the built-in pictures too. `most` is for one prompt, and `why` says what limits it."""
    own, size = [], 0
    for prompt in prompts:
        own.append(with_its_column(prompt, reads_it=most > 0))
        size = grown(size, own[-1], prompt.origin)
        if (count := len(own[-1].images)) > most:
            has = "a picture" if count == 1 else f"{count} pictures"
            raise QuantcheckError(f"{prompt.origin} has {has}, and {why}.")
    if most < 1:
        return own
    from quantcheck._prompts.builtin_images import image_prompts

    drawn = [it for it in image_prompts(preset) if len(it.images) <= most]
    # A tower is replayed on the first built-in picture, and the layers on text.
    drawn = drawn[:1] if any(it.images for it in own) else drawn
    return [*(with_prose(own, preset) if all(it.images for it in own) else own), *drawn]


def with_its_column(prompt: Prompt, *, reads_it: bool) -> Prompt:
    """The pictures of the row's `image` column go to their marks, or before the question."""
    messages, urls = copy.deepcopy(prompt.messages or []), []
    if prompt.beside and reads_it:
        cell, folders = prompt.beside
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            cell = unpacked(cell, "image", prompt.origin)
        listed = cell if isinstance(cell, list | tuple) else [cell]
        urls = [carried(it, prompt.origin, folders) for it in listed]
    for message in messages if urls else ():
        if isinstance(message["content"], str) and _TAG in message["content"]:
            message["content"] = _parts(message["content"])
    lists = (it["content"] for it in messages if isinstance(it["content"], list))
    marks = [part for parts in lists for part in parts if part == IMAGE_MARK]
    if marks and len(marks) != len(urls):
        has = f"its image column has {len(urls)}" if reads_it else "pictures can't be run here"
        raise QuantcheckError(
            f"{prompt.origin}: it has places for {len(marks)} pictures, and {has}."
        )
    if not urls:
        return prompt.model_copy(update={"beside": None})
    if not marks:
        asking = next((it for it in messages if it["role"] == "user"), messages[0])
        marks, said = [dict(IMAGE_MARK) for _ in urls], asking["content"]
        asking["content"] = [*marks, *(_parts(said) if isinstance(said, str) else said)]
    for mark, url in zip(marks, urls, strict=True):
        mark |= image_part(url)
    return prompt.model_copy(update={"messages": messages, "kind": IMAGE, "beside": None})


def _parts(text: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for piece in map(str.strip, text.split(_TAG)):
        parts += [dict(IMAGE_MARK), *([{"type": "text", "text": piece}] if piece else [])]
    return parts[1:]
