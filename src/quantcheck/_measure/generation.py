"""Free generation: greedy for every prompt, and seeded sampling for some."""

from quantcheck._engines.interface import Completion, Request
from quantcheck._measure import planning
from quantcheck._measure.session import Session
from quantcheck._metrics.statistics import mean
from quantcheck._options.presets import Preset
from quantcheck._prompts.markers import answer_text
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Answer


def generate(
    session: Session, prompts: list[Prompt], prompt_ids: list[list[int]], preset: Preset
) -> list[Answer]:
    """For the prompts that have no picture."""
    asked = planning.to_answer(prompts, prompt_ids)
    if not asked:
        return []
    plan = [(index, False) for index in asked]
    plan += [(index, True) for index in list(asked)[: preset.sampled_answers]]
    requests = [
        Request(
            asked[index],
            min(preset.max_new_tokens, session.context - len(asked[index])),
            seed=index if sampled else None,
        )
        for index, sampled in plan
    ]
    (completions,) = map(session.run, session.through("generating", [requests]))
    session.ran("generation")
    return [
        answer_of(session, index, request, completion)
        for (index, _), request, completion in zip(plan, requests, completions, strict=True)
    ]


def answer_of(session: Session, prompt: int, request: Request, completion: Completion) -> Answer:
    return Answer(
        prompt=prompt,
        sampled=request.seed is not None,
        token_ids=completion.token_ids,
        text=answer_text(session.tokenizer, request.token_ids, completion.token_ids),
        stopped=completion.stopped,
        surprisal=-mean(completion.log_probabilities),
    )
