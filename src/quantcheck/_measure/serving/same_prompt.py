"""The server's template and tokenizer against the reference's, by the ids or counts it gives."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from quantcheck._engines.server.client import PLAIN, Server
from quantcheck._engines.server.replies import Reply
from quantcheck._measure.serving.vocabulary import Vocabulary
from quantcheck._prompts.encode import encode
from quantcheck._recording.manifest import Manifest
from quantcheck._schema.measurements import RAN, not_applicable, skipped


def match_prompts(
    server: Server, manifest: Manifest, replies: dict[int, Reply], vocabulary: Vocabulary
) -> dict[int, list[int]]:
    """The ids that the server's model was given, for each reply whose prompt came out right."""
    matched, prompts = {}, manifest.prompts
    chats = {n: it for n, it in replies.items() if prompts[n].messages and not prompts[n].pictures}
    encoded = chats or _shortest_text(server, manifest)

    def spellings(index: int) -> Iterator[list[int]]:
        yield manifest.prompt_ids[index]
        # A server's template prints the real date, in any time zone.
        for days in (0, -1, 1):
            yield encode(prompts[index], vocabulary.tokenizer, datetime.now() + timedelta(days))

    for index, reply in encoded.items():
        if ids := next((it for it in spellings(index) if fits(reply, it)), None):
            matched[index] = ids
        else:
            server.seen.reencoded_prompts.append(index)
    is_told = any(it.prompt_tokens for it in encoded.values())
    result = RAN if is_told else skipped("the server gives neither a prompt's ids nor their count")
    if not any(it.messages or it.text for it in prompts):
        result = not_applicable("every prompt is token ids")
    server.seen.checks["prompt"] = result
    return {index: ids for index, ids in matched.items() if index in chats}


def fits(reply: Reply, token_ids: list[int]) -> bool:
    """As far as the reply says."""
    return reply.prompt_ids in (None, token_ids) and reply.prompt_tokens in (None, len(token_ids))


def _shortest_text(server: Server, manifest: Manifest) -> dict[int, Reply]:
    texts = {index: it.text for index, it in enumerate(manifest.prompts) if it.text}
    if not texts or PLAIN not in server.routes:
        return {}
    index = min(texts, key=lambda it: len(texts[it]))
    reply = server.one(server.complete, manifest.prompts[index])
    return {index: reply} if reply else {}
