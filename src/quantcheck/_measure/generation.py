"""Free generation: greedy for every prompt, and seeded sampling for some."""

from quantcheck._engines.interface import Request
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
    asked = {i: prompt_ids[i] for i, prompt in enumerate(prompts) if prompt.messages is not None}
    asked = asked or {
        index: ids[: min(_CONTINUED_TOKENS, len(ids) - 1)]
        for index, ids in enumerate(prompt_ids[:_CONTINUED_TEXTS])
        if not prompts[index].is_known_prose
    }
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
        Answer(
            prompt=index,
            sampled=sampled,
            token_ids=completion.token_ids,
            text=answer_text(session.tokenizer, asked[index], completion.token_ids),
            stopped=completion.stopped,
            surprisal=-mean(completion.log_probabilities),
        )
        for (index, sampled), completion in zip(plan, completions, strict=True)
    ]
