"""A server that ends its answers too soon."""

import statistics
from collections.abc import Iterator

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._checks.generation.answers import symptoms
from quantcheck._checks.serving.rules.own_answers import measured_loss
from quantcheck._prompts.markers import unmarked
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Generation, Logits
from quantcheck._schema.served import ScoredToken, Served

_FIX = (
    "Check the server's stop strings and stop_token_ids, eos_token_id and max_new_tokens in "
    "generation_config.json, and any proxy in front of it."
)


def early_stops(
    case: Case, served: Served, logits: Logits | None, generations: list[Generation]
) -> list[Problem]:
    """Report answers that end too soon.

    They are judged by their logprobs, or else by their length where they should take a sentence.
    """
    scored = list(_by_scores(served, logits))
    if any(problem.severity == "fail" for problem in scored):
        return scored
    answers = [
        answer
        for answer, generation in zip(served.answers, generations, strict=True)
        if not generation.quantized.symptoms and _takes_a_sentence(generation, case)
    ]
    if case.manifest is None and not answers:
        # A user's own prompts may each want one word. The serving checks' questions don't.
        asked = (served.contrasts.get(name, ()) for name in ("prefix-cache", "load"))
        answers = [contrast.plain for contrasts in asked for contrast in contrasts]
        answers = [answer for answer in answers if not symptoms(answer, "")]
    short = sum(_is_short(answer.text, answer.stopped) for answer in answers)
    if short < max(thresholds.LEAST_FAIR_ANSWERS, thresholds.DEGENERATE_SHARE * len(answers)):
        return scored
    message = (
        f"{short} of {len(answers)} answers that should take a sentence end after a few words."
    )
    evidence = {"answers": len(answers), "quantized": short}
    return [Problem("stops-early", message, _FIX, evidence=evidence)]


def _takes_a_sentence(generation: Generation, case: Case) -> bool:
    prompt = case.prompts[generation.prompt]
    if prompt.traffic:
        return False
    if reference := generation.reference:
        return len(unmarked(reference.text).encode()) > 2 * thresholds.SHORT_ANSWER_BYTES
    return prompt.is_builtin and prompt.messages is not None and not prompt.images


def _is_short(text: str, stopped: bool) -> bool:
    text = unmarked(text).strip()
    is_unfinished = len(text.split()) <= thresholds.SHORT_ANSWER_WORDS or text[-1].isalnum()
    return stopped and is_unfinished and len(text.encode()) <= thresholds.SHORT_ANSWER_BYTES


def _by_scores(served: Served, logits: Logits | None) -> Iterator[Problem]:
    """Report answers that end where the model would go on. One warns, and two fail."""
    loss = measured_loss(logits)

    def is_early(stop: ScoredToken) -> bool:
        # A lossy model is furthest from the reference where it chooses another token.
        return stop.regret > thresholds.STOP_REGRET * (1 + max(loss, stop.prompt_kl or 0.0))

    lengths = {
        answer.prompt: len(answer.tokens)
        for answer in served.scored_answers
        if answer.stop and is_early(answer.stop)
    }
    if not lengths:
        return
    count = len({answer.prompt for answer in served.scored_answers})
    yield Problem(
        "stops-early",
        f"{len(lengths)} of {count} answers end where the model would go on, typically after "
        f"{statistics.median_low(lengths.values())} tokens.",
        _FIX,
        severity="fail" if len(lengths) >= min(2, count) else "warn",
        evidence={"answers": count, "quantized": len(lengths), "prompts": sorted(lengths)},
    )
