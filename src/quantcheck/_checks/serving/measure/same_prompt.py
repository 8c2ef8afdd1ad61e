"""The server's template and tokenizer against the reference's, by the ids or counts it gives."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta

from quantcheck._checks import planning
from quantcheck._checks.serving.measure.vocabulary import Vocabulary
from quantcheck._engines.encoders import Renderings
from quantcheck._engines.openai.client import CHAT, COMPLETIONS, Server
from quantcheck._engines.openai.replies import Reply
from quantcheck._errors import UnmeasurableError
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._schema.measurements import RAN, not_applicable, skipped

_TOOL_LAYOUT_TOLERANCE = 0.1
_NO_TEMPLATE = "the server has a chat template, and the reference has none to hold it to"


def match_prompts(
    server: Server,
    manifest: Manifest,
    replies: dict[int, Reply],
    vocabulary: Vocabulary,
    renderings: Renderings,
) -> dict[int, list[int]]:
    """The ids that the server's model was given, for each reply where they are known."""
    prompts = manifest.prompts
    chats = {
        index: reply
        for index, reply in replies.items()
        if prompts[index].messages and not prompts[index].images
    }
    matched = _check(server, manifest, chats or _shortest_text(server, manifest), renderings)
    known = {index: ids for index, ids in matched.items() if index in chats}
    starts = planning.to_answer(prompts, manifest.prompt_ids)
    starts |= {
        sequence.prompt: sequence.token_ids[: sequence.first_scored]
        for sequence in manifest.picture_sequences
    }
    for index, reply in replies.items():
        if index not in chats and index in starts and _fits(reply, starts[index]):
            known[index] = starts[index]
        elif index in chats and reply.prompt_ids and all(map(vocabulary.has, reply.prompt_ids)):
            known[index] = reply.prompt_ids
    return known


def _check(
    server: Server, manifest: Manifest, replies: dict[int, Reply], renderings: Renderings
) -> dict[int, list[int]]:
    """Run the `prompt` check, and return the ids of each prompt that matches the reference's."""
    prompts, matched = manifest.prompts, {}
    has_counts = any(reply.prompt_tokens for reply in replies.values())
    result = (
        RAN if has_counts else skipped("the server gives neither a prompt's ids nor their count")
    )
    if not any(prompt.messages or prompt.text for prompt in prompts):
        result = not_applicable("every prompt is token ids")
    # A server's template prints the real date, in any time zone.
    dates = tuple(datetime.now() + timedelta(days) for days in (0, -1, 1))

    def encodings(index: int) -> Iterator[list[int]]:
        yield manifest.prompt_ids[index]
        yield from filter(None, renderings.of(prompts[index], dates))

    for index, reply in replies.items():
        try:
            if ids := next((ids for ids in encodings(index) if _fits(reply, ids)), None):
                matched[index] = ids
            elif prompts[index].messages and server.chat_path == CHAT and renderings.is_base_model:
                result = skipped(_NO_TEMPLATE)
            elif not _is_rendered_freely(prompts[index]):
                server.seen.reencoded_prompts.append(index)
            elif reply.prompt_ids or not _is_about_as_long(reply, manifest.prompt_ids[index]):
                server.seen.tools.reencoded.append(index)
        except UnmeasurableError as error:
            result = skipped(str(error))
    server.seen.checks["prompt"] = result
    return matched


def _is_rendered_freely(prompt: Prompt) -> bool:
    """Whether healthy servers differ on a built-in prompt: each writes tools in its own way."""
    return prompt.traffic is not None and bool(prompt.tools or prompt.chat_template_kwargs)


def _is_about_as_long(reply: Reply, token_ids: list[int]) -> bool:
    return math.isclose(reply.prompt_tokens or 0, len(token_ids), rel_tol=_TOOL_LAYOUT_TOLERANCE)


def _fits(reply: Reply, token_ids: list[int]) -> bool:
    """Whether a reply's prompt ids and token count, where it gives them, match these ids."""
    return reply.prompt_ids in (None, token_ids) and reply.prompt_tokens in (None, len(token_ids))


def _shortest_text(server: Server, manifest: Manifest) -> dict[int, Reply]:
    texts = {index: prompt.text for index, prompt in enumerate(manifest.prompts) if prompt.text}
    if not texts or COMPLETIONS not in server.routes:
        return {}
    index = min(texts, key=lambda index: len(texts[index]))
    reply = server.one(server.complete, manifest.prompts[index])
    return {index: reply} if reply else {}
