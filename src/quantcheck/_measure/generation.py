"""Free generation: greedy for every prompt, and seeded sampling for some."""

from quantcheck._engines.interface import Completion, Request
from quantcheck._measure.session import Session
from quantcheck._metrics.statistics import mean
from quantcheck._options.presets import Preset
from quantcheck._prompts.markers import answer_text
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Answer

# With nothing to answer, a model continues the first tokens of some texts instead.
_CONTINUED_TEXTS, _CONTINUED_TOKENS = 12, 32


def generate(
    session: Session, prompts: list[Prompt], prompt_ids: list[list[int]], preset: Preset
) -> list[Answer]:
    """For the prompts that have no picture."""
    plain = {index: prompt_ids[index] for index, it in enumerate(prompts) if not it.pictures}
    asked = {index: ids for index, ids in plain.items() if prompts[index].messages is not None}
    asked = asked or {
        index: ids[: min(_CONTINUED_TOKENS, len(ids) - 1)]
        for index, ids in list(plain.items())[:_CONTINUED_TEXTS]
        if not prompts[index].is_known_prose
    }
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
