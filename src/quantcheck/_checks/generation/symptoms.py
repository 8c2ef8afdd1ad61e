"""Degenerate output, judged against the reference's rate on the same prompts."""

import math
from dataclasses import replace

from quantcheck import _thresholds as thresholds
from quantcheck._checks.case import Case
from quantcheck._checks.generation.answers import is_stuck, symptoms
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.logits.budget import LOSS_FIX
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._metrics.statistics import mean, sign_test
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Answer
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Generation, Severity, Text

_SYMPTOM_PHRASES = {
    "empty-output": "are empty",
    "repetition": "loop",
    "word-salad": "are word salad",
    "never-stops": "run to the token limit",
}
NO_REFERENCE_FIX = "Run `quantcheck compare` against the reference to find the layer."


def generations(
    answers: list[Answer], prompts: list[Prompt], reference_answers: list[Answer]
) -> list[Generation]:
    """Pair each of QUANT's answers with the reference's, and find the symptoms of both."""
    references = {(answer.prompt, answer.sampled): answer for answer in reference_answers}
    found = []
    for answer in answers:
        prompt = prompts[answer.prompt].preview
        reference = references.get((answer.prompt, answer.sampled))
        found.append(
            Generation(
                prompt=answer.prompt,
                sampled=answer.sampled,
                reference=_text(reference, prompt, None) if reference else None,
                quantized=_text(answer, prompt, reference),
            )
        )
    return found


def answer_problems(
    answers: list[Generation], prompts: list[Prompt], *, is_base_model: bool = False
) -> list[Problem]:
    """Return a problem for each symptom that is notable among the answers.

    Answers to image prompts are also judged by themselves, so that the rest can't dilute them.
    Those to traffic prompts have rules of their own.
    """
    answers = [answer for answer in answers if not prompts[answer.prompt].traffic]
    if is_base_model:
        answers = list(map(_without_greedy_loop, answers))
    problems = text_problems(answers)
    for problem in text_problems([answer for answer in answers if prompts[answer.prompt].images]):
        if problem.severity == "fail" and problem.key not in {known.key for known in problems}:
            problems = [known for known in problems if known.code != problem.code]
            problems.append(replace(problem, message=f"With images, {problem.message}"))
    return problems


def _without_greedy_loop(answer: Generation) -> Generation:
    """Drop `repetition` from a base model's greedy answer that has no reference to compare with.

    Healthy base models repeat a phrase under greedy decoding.
    """
    text = answer.quantized
    if answer.reference or answer.sampled or is_stuck(text.text):
        return answer
    others = [code for code in text.symptoms if code != "repetition"]
    return answer.model_copy(update={"quantized": text.model_copy(update={"symptoms": others})})


def text_problems(answers: list[Generation]) -> list[Problem]:
    """Test each symptom's rate against the reference's, or against a fixed share without one."""

    def is_new(code: str, answer: Generation) -> bool:
        return code in answer.quantized.symptoms and code not in _reference_symptoms(answer)

    has_reference = any(answer.reference for answer in answers)
    # Where the reference is degenerate too, QUANT can't be blamed.
    fair = [answer for answer in answers if not _reference_symptoms(answer)]
    degenerate = sum(bool(answer.quantized.symptoms) for answer in fair)
    is_systematic = bool(fair) and degenerate >= thresholds.DEGENERATE_SHARE * len(fair)
    if len(fair) < len(answers):
        # A reference that is often degenerate itself leaves a few fair answers by luck.
        improved = sum(
            bool(_reference_symptoms(answer)) and not answer.quantized.symptoms
            for answer in answers
        )
        is_systematic &= sign_test(degenerate, improved) < thresholds.SIGNIFICANCE
    problems, stuck = [], sum(is_stuck(answer.quantized.text) for answer in fair)
    for code, phrase in _SYMPTOM_PHRASES.items():
        worse = sum(is_new(code, answer) for answer in answers)
        before = sum(code in _reference_symptoms(answer) for answer in answers)
        count = sum(code in answer.quantized.symptoms for answer in answers)
        if has_reference:
            notable = sign_test(worse, before - (count - worse)) < thresholds.SIGNIFICANCE
        else:
            notable = count >= thresholds.NOTABLE_SHARE * len(answers) > 0
        enough = len(fair) >= thresholds.LEAST_FAIR_ANSWERS or code != "never-stops"
        fails = is_systematic and enough and worse >= thresholds.SYMPTOM_SHARE * degenerate > 0
        if code == "repetition" and stuck:
            notable, phrase = True, f"{phrase} ({stuck} on a single token)"
            fails |= stuck >= max(2, thresholds.STUCK_SHARE * len(answers))
        if notable or fails:
            against = f", against {before} of the reference's" if has_reference else ""
            severity: Severity = "fail" if fails else "warn"
            problems.append(
                Problem(
                    code,
                    f"{count} of {len(answers)} answers {phrase}{against}.",
                    LOSS_FIX if has_reference else NO_REFERENCE_FIX,
                    severity=severity,
                    evidence={"answers": len(answers), "quantized": count, "reference": before},
                )
            )
    return problems


def ignored_stop(case: Case) -> list[Problem]:
    """Find answers that run past a token which ends the reference's, but is no EOS for QUANT."""
    stops = {answer.token_ids[-1] for answer in case.reference_answers if answer.stopped}
    answers = case.of(GenerationRecord).answers
    passed = [found for answer in answers if (found := stops & set(answer.token_ids[:-1]))]
    if not passed:
        return []
    tokens = sorted(set().union(*passed))
    return [
        Problem(
            "never-stops",
            f"{len(passed)} of {len(answers)} answers run on past token {tokens}, "
            "where the reference stops.",
            f"Add {tokens} to eos_token_id in generation_config.json.",
            blame="config",
            spoils_answers=True,
            evidence={"token_ids": tokens},
        )
    ]


def entropy_problems(case: Case) -> list[Problem]:
    """Find a collapse of next-token entropy, against the reference or on built-in prose."""
    if case.manifest is None:
        return _prose_problems(case)
    scores = case.of(LogitsRecord).scores
    before = mean([entropy for score in scores for entropy in score.entropy_reference])
    after = mean([entropy for score in scores for entropy in score.entropy_quantized])
    if (
        before > thresholds.LEAST_REFERENCE_ENTROPY
        and after < thresholds.ENTROPY_COLLAPSE_RATIO * before
    ):
        return [_collapse(f"against the reference's {before:.2f}", after, reference=before)]
    return []


def _prose_problems(case: Case) -> list[Problem]:
    """Judge entropy and perplexity with no reference, on prose whose difficulty is known."""
    prose = [
        score for score in case.of(LogitsRecord).scores if case.prompts[score.prompt].is_known_prose
    ]
    entropy = mean([value for score in prose for value in score.entropy_quantized])
    surprisal = mean([nll for score in prose for nll in score.nll_quantized])
    if entropy < thresholds.COLLAPSED_ENTROPY:
        return [_collapse("on prose that no model could be sure of", entropy)]
    if surprisal > math.log(thresholds.SALAD_PERPLEXITY):
        perplexity = math.exp(min(surprisal, 50))
        message = f"Its perplexity on plain English prose is {perplexity:,.0f}: it can't read."
        evidence = {"perplexity": perplexity}
        return [Problem("word-salad", message, NO_REFERENCE_FIX, evidence=evidence)]
    return []


def _collapse(context: str, entropy: float, **evidence: float) -> Problem:
    return Problem(
        "entropy-collapse",
        f"Next-token entropy is {entropy:.2f} nats, {context}: sampling has no choices left.",
        "Check the scale of the final norm, lm_head and any logit scale in the config.",
        evidence={"quantized": entropy, **evidence},
    )


def _text(answer: Answer, prompt: str, reference: Answer | None) -> Text:
    found = symptoms(answer, prompt, reference)
    return Text(
        text=answer.text,
        tokens=len(answer.token_ids),
        stopped=answer.stopped,
        symptoms=found,
        parsed_calls=answer.parsed_calls,
    )


def _reference_symptoms(generation: Generation) -> list[str]:
    return generation.reference.symptoms if generation.reference else []
