"""The answers to traffic prompts, each held only to what the reference manages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from quantcheck import _thresholds as thresholds
from quantcheck._checks.generation import metrics
from quantcheck._checks.generation.answers import is_stuck
from quantcheck._checks.generation.reasoning import is_run_to_its_end
from quantcheck._checks.generation.symptoms import NO_REFERENCE_FIX
from quantcheck._checks.logits.budget import LOSS_FIX
from quantcheck._prompts.markers import unmarked
from quantcheck._prompts.replies import after_thinking, read_calls
from quantcheck._prompts.rows import Prompt, Traffic
from quantcheck._prompts.schemas import json_state, schema_state
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Behaviour, Generation, Text
from quantcheck._wording import some

_DEGENERATE = ("repetition", "word-salad", "empty-output")


@dataclass(frozen=True, slots=True)
class _Goal:
    """Something that some traffic prompts ask for, and how to tell that an answer did it."""

    name: str
    code: str
    failure: str
    is_asked: Callable[[Traffic], object]
    is_met: Callable[[Text, Prompt, Traffic], bool]
    can_fail: bool = False


def _has_calls(answer: Text, prompt: Prompt, asks: Traffic) -> bool:
    read = (answer.text, answer.stopped, prompt.tools or [])
    return schema_state(*read) == "valid" and len(read_calls(*read)[1]) >= asks.calls


_CALLS = _Goal(
    "tool calls made as asked",
    "broken-tool-calls",
    "does not make the tool calls that are asked for",
    lambda asks: asks.calls,
    _has_calls,
    can_fail=True,
)
_GOALS = (
    _CALLS,
    _Goal(
        "answers that use a tool's result",
        "tool-results-lost",
        "does not use the tool's result",
        lambda asks: asks.quote,
        lambda answer, _, asks: str(asks.quote) in after_thinking(answer.text, answer.stopped),
    ),
    _Goal(
        "answers that fit a JSON schema",
        "broken-json",
        "gives no JSON that fits the schema",
        lambda asks: asks.json_schema,
        lambda answer, _, asks: (
            json_state(answer.text, answer.stopped, asks.json_schema or {}) == "valid"
        ),
    ),
)
# Whether the reference and QUANT met a goal. None is no answer, or one that was cut first.
_Outcome = tuple[bool | None, bool | None]


def goal_rows(generations: list[Generation], prompts: list[Prompt]) -> list[Behaviour]:
    """Return a row for each goal that some prompt asked for."""
    rows = []
    for goal in _GOALS:
        if outcomes := _outcomes(goal, generations, prompts):
            before, after = zip(*outcomes, strict=True)
            has_reference = any(answer.reference for answer in generations)
            rows.append(
                Behaviour(
                    name=goal.name,
                    reference_begun=len(before) - before.count(None) if has_reference else None,
                    reference_sound=before.count(True) if has_reference else None,
                    quantized_begun=len(after) - after.count(None),
                    quantized_sound=after.count(True),
                )
            )
    return rows


def traffic_problems(
    generations: list[Generation], prompts: list[Prompt], mask_key: Callable[[str], str]
) -> list[Problem]:
    answers = [
        answer
        for answer in generations
        if prompts[answer.prompt].traffic and not is_run_to_its_end(answer, prompts)
    ]
    in_scripts = [answer for answer in answers if prompts[answer.prompt].is_script]
    return [
        *_missed_goals(generations, prompts),
        *_degenerate([answer for answer in answers if answer not in in_scripts], prompts, mask_key),
        *_degenerate(in_scripts, prompts, mask_key),
    ]


def untested_calls(generations: list[Generation], prompts: list[Prompt]) -> list[Problem]:
    """Return a note if healthy answers all reached the token limit before they made a call."""
    outcomes = [after for _, after in _outcomes(_CALLS, generations, prompts)]
    asked = (answer for answer in generations if prompts[answer.prompt].tools)
    if set(outcomes) != {None} or any(answer.quantized.symptoms for answer in asked):
        return []
    message = "No tool call was checked, since every answer reached the token limit first."
    fix = "Use --preset standard, or raise --max-new-tokens."
    return [Problem("not-checked", message, fix, severity="info")]


def _outcomes(goal: _Goal, generations: list[Generation], prompts: list[Prompt]) -> list[_Outcome]:
    def met(answer: Text | None, prompt: Prompt, asks: Traffic) -> bool | None:
        is_met = answer is not None and goal.is_met(answer, prompt, asks)
        return is_met if answer and (is_met or answer.stopped) else None

    # An answer that was run to its end comes after the one that was cut, and takes its place.
    latest = {answer.prompt: answer for answer in sorted(generations, key=lambda one: one.sampled)}
    return [
        (met(answer.reference, prompt, asks), met(answer.quantized, prompt, asks))
        for index, answer in latest.items()
        if (asks := (prompt := prompts[index]).traffic) and goal.is_asked(asks)
    ]


def _missed_goals(generations: list[Generation], prompts: list[Prompt]) -> Iterator[Problem]:
    """Report a goal that QUANT misses on most of the prompts where the reference meets it."""
    for goal in _GOALS:
        fair = [after for before, after in _outcomes(goal, generations, prompts) if before]
        missed = fair.count(False)
        if missed >= max(2, thresholds.NOTABLE_SHARE * len(fair)):
            fails = goal.can_fail and missed >= thresholds.DEGENERATE_SHARE * len(fair)
            yield Problem(
                goal.code,
                f"On {missed} of {len(fair)} prompts where the reference does, it {goal.failure}.",
                f"Calibrate on conversations with tools. {LOSS_FIX}",
                severity="fail" if fails else "warn",
                evidence={"answers": len(fair), "quantized": missed},
            )


def _degenerate(
    answers: list[Generation], prompts: list[Prompt], mask_key: Callable[[str], str]
) -> Iterator[Problem]:
    """Judge one group of answers, so that the other prompts' healthy ones can't dilute it."""
    managed = [answer for answer in answers if _is_managed(answer, prompts[answer.prompt])]
    bad = [answer for answer in managed if set(answer.quantized.symptoms) & set(_DEGENERATE)]
    stuck = [answer for answer in answers if _is_stuck_alone(answer, is_managed=answer in managed)]
    is_systematic = len(bad) >= max(
        thresholds.LEAST_FAIR_ANSWERS, thresholds.DEGENERATE_SHARE * len(managed)
    )
    if not (is_systematic or stuck):
        return
    named, among = (bad, managed) if is_systematic else (stuck, answers)
    codes = [code for answer in named for code in answer.quantized.symptoms]
    kinds = dict.fromkeys(prompts[answer.prompt].kind for answer in named)
    yield Problem(
        max(_DEGENERATE, key=codes.count),
        f"On {some(kinds, 4)} prompts, {len(named)} of {len(among)} answers are degenerate. One "
        f"is {mask_key(named[0].quantized.text)[:60]!r}.",
        LOSS_FIX if named[0].reference else NO_REFERENCE_FIX,
        severity="fail" if is_systematic or len(stuck) > 1 else "warn",
        evidence={"answers": len(among), "prompts": [answer.prompt for answer in named]},
    )


def _is_managed(answer: Generation, prompt: Prompt) -> bool:
    """Whether a healthy model would answer this well. In another script, only a reference says."""
    if (reference := answer.reference) is None:
        return not prompt.is_script
    if not prompt.is_script:
        return not reference.symptoms
    # A model that hardly knows a language gives the question back.
    own = reference.text.replace(prompt.preview, "")
    is_in_script = metrics.scripts(own, least_letters=2 * len(prompt.preview))
    return not reference.symptoms and bool(is_in_script & metrics.scripts(prompt.preview))


def _is_stuck_alone(answer: Generation, *, is_managed: bool) -> bool:
    """Whether QUANT alone is stuck on one token, and not for lack of a language."""
    text = answer.quantized.text
    if not is_stuck(text) or (answer.reference and answer.reference.symptoms):
        return False
    piece = metrics.longest_loop(unmarked(text).strip()).piece
    return piece.isascii() and (is_managed or not any(map(str.isalpha, piece)))
