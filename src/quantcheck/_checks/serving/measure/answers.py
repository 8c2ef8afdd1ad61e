"""Free generation on a server."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from quantcheck._checks import planning
from quantcheck._engines.openai.client import CHAT, COMPLETIONS, Server, response_format
from quantcheck._engines.openai.features import is_fault
from quantcheck._engines.openai.http import RefusedError, ServerFailedError
from quantcheck._engines.openai.replies import Reply
from quantcheck._options.presets import SAMPLING_TEMPERATURE, Preset
from quantcheck._progress import OnProgress
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest

# vLLM takes a penalty from generation_config.json, and the reference's answers had none.
_NO_PENALTY = {"repetition_penalty": 1.0}
_SHORTEST_LONG_LIMIT = 512


class _Asked(NamedTuple):
    number: int
    prompt: Prompt
    sampled: bool
    limit: int


def generate(
    server: Server,
    prompts: Sequence[Prompt | None],
    preset: Preset,
    manifest: Manifest | None,
    on_progress: OnProgress,
) -> dict[int, Reply]:
    """Generate every answer, and return the greedy replies by prompt.

    With a reference, the server is asked what the reference was asked.
    """
    text_only = {
        index: prompt for index, prompt in enumerate(prompts) if prompt and not prompt.images
    }
    asked = {index: prompt for index, prompt in text_only.items() if prompt.messages is not None}
    if not asked and manifest:
        starts = planning.to_answer(manifest.prompts, manifest.prompt_ids)
        text_only = {index: Prompt(kind="text", token_ids=ids) for index, ids in starts.items()}
    asked = asked or text_only
    limit = preset.max_new_tokens
    plan = [_Asked(index, prompt, False, limit) for index, prompt in asked.items()]
    sampled = planning.to_sample(asked, preset)
    plan += [_Asked(index, asked[index], True, limit) for index in sampled]
    plan += [
        _Asked(index, prompt, False, limit)
        for index, prompt in enumerate(prompts)
        if prompt and prompt.images
    ]
    server.seen.is_base_model = server.chat_path == COMPLETIONS
    greedy = _send(server, plan, manifest, "generating", on_progress)
    finished = planning.to_finish(prompts, server.seen.answers)
    finished |= planning.to_finish(prompts, manifest.answers if manifest else [])
    # Without a reasoning parser, a block that the template opens shows only once it is closed.
    finished |= {index for index, one in asked.items() if one.traffic and one.traffic.reasons}
    room = {index: _room(server, reply) for index, reply in greedy.items()}
    long_runs = [
        _Asked(index, asked[index], True, min(limit, room[index]))
        for index in sorted(finished & room.keys())
        if (limit := planning.reasoning_limit(asked[index], preset))
    ]
    if long_runs and not server.is_down:
        _send(server, long_runs, manifest, "reasoning to the end", on_progress)
    server.seen.answers.sort(key=lambda answer: answer.sampled)
    return greedy


def _room(server: Server, reply: Reply) -> int:
    """Return how many tokens can follow a reply's prompt, if the server has said."""
    return (server.context or sys.maxsize) - (reply.prompt_tokens or 0)


def _send(
    server: Server,
    plan: list[_Asked],
    manifest: Manifest | None,
    stage: str,
    on_progress: OnProgress,
) -> dict[int, Reply]:
    """Add the plan's answers to `server.seen`, and return the greedy replies by prompt."""
    seen, settings = server.seen, manifest.picture_settings if manifest else {}

    async def complete(asked: _Asked) -> Reply:
        index, prompt, sampled, limit = asked
        is_scored = bool(manifest) and not sampled
        reply = await server.complete(
            prompt,
            top=is_scored and not prompt.traffic,
            max_tokens=limit,
            seed=index,
            temperature=SAMPLING_TEMPERATURE if sampled else 0,
            **_NO_PENALTY if is_scored else {},
            **{"mm_processor_kwargs": settings} if settings and prompt.images else {},
            **response_format(prompt),
        )
        reply.answer.prompt, reply.answer.sampled = index, sampled
        if schema := response_format(prompt):
            seen.took_schemas = "response_format" in server.as_sent(CHAT, {}, schema)
        return reply

    async def answer(asked: _Asked) -> Reply | None:
        """A server may refuse a traffic prompt, and a longer limit that it has no room for."""
        try:
            return await complete(asked)
        except (RefusedError, ServerFailedError) as error:
            if is_fault(error) or not asked.prompt.traffic:
                raise
            if asked.sampled and asked.limit > _SHORTEST_LONG_LIMIT:
                return await answer(asked._replace(limit=asked.limit // 2))
            seen.refused_traffic.append(str(error))
            seen.asked -= 1
            return None

    seen.asked += len(plan)
    stage = f"{stage}, in {len(plan)} requests"
    ended = list(filter(None, server.each(answer, plan, partial(on_progress, stage)).values()))
    replies = [reply for reply in ended if not reply.withheld]
    seen.withheld += [server.shown(reply.withheld) for reply in ended if reply.withheld]
    seen.answers += [reply.answer for reply in replies]
    return {reply.answer.prompt: reply for reply in replies if not reply.answer.sampled}
