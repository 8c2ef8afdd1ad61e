"""Free generation on a server."""

from collections.abc import Sequence

from quantcheck._checks import planning
from quantcheck._engines.openai.client import PLAIN, Server
from quantcheck._engines.openai.replies import Reply
from quantcheck._options.presets import SAMPLING_TEMPERATURE, Preset
from quantcheck._progress import OnProgress
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest

# vLLM takes a penalty from generation_config.json, and the reference's answers had none.
_NO_PENALTY = {"repetition_penalty": 1.0}


def generate(
    server: Server,
    prompts: Sequence[Prompt | None],
    preset: Preset,
    manifest: Manifest | None,
    on_progress: OnProgress,
) -> dict[int, Reply]:
    """Gives the greedy replies, by prompt. With a reference, it asks what that was asked."""
    plain = {index: it for index, it in enumerate(prompts) if it and not it.images}
    asked = {index: it for index, it in plain.items() if it.messages is not None}
    if not asked and manifest:
        starts = planning.to_answer(manifest.prompts, manifest.prompt_ids)
        plain = {index: Prompt(kind="text", token_ids=ids) for index, ids in starts.items()}
    asked = asked or plain
    plan = [(index, it, False) for index, it in asked.items()]
    plan += [(index, it, True) for index, it, _ in plan[: preset.sampled_answers]]
    plan += [(index, it, False) for index, it in enumerate(prompts) if it and it.images]
    settings = manifest.picture_settings if manifest else {}

    async def answer(item: tuple[int, Prompt, bool]) -> Reply:
        index, prompt, sampled = item
        is_scored = bool(manifest) and not sampled
        reply = await server.complete(
            prompt,
            top=is_scored,
            max_tokens=preset.max_new_tokens,
            seed=index,
            temperature=SAMPLING_TEMPERATURE if sampled else 0,
            **_NO_PENALTY if is_scored else {},
            **{"mm_processor_kwargs": settings} if settings and prompt.images else {},
        )
        reply.answer.prompt, reply.answer.sampled = index, sampled
        return reply

    stage = f"generating, in {len(plan)} requests"
    ended = server.each(answer, plan, lambda done: on_progress(stage, done)).values()
    replies = [reply for reply in ended if not reply.withheld]
    server.seen.asked, server.seen.is_base_model = len(plan), server.chat_path == PLAIN
    server.seen.withheld = [server.shown(reply.withheld) for reply in ended if reply.withheld]
    server.seen.answers = sorted((it.answer for it in replies), key=lambda it: it.sampled)
    return {it.answer.prompt: it for it in replies if not it.answer.sampled}
