"""Free generation on a server."""

from collections.abc import Sequence

from quantcheck._checks import planning
from quantcheck._engines.openai.client import COMPLETIONS, Server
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
    plan = [(index, prompt, False) for index, prompt in asked.items()]
    plan += [(index, prompt, True) for index, prompt, _ in plan[: preset.sampled_answers]]
    plan += [
        (index, prompt, False) for index, prompt in enumerate(prompts) if prompt and prompt.images
    ]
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
    server.seen.asked, server.seen.is_base_model = len(plan), server.chat_path == COMPLETIONS
    server.seen.withheld = [server.shown(reply.withheld) for reply in ended if reply.withheld]
    server.seen.answers = sorted(
        (reply.answer for reply in replies), key=lambda answer: answer.sampled
    )
    return {reply.answer.prompt: reply for reply in replies if not reply.answer.sampled}
