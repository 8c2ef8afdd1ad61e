"""Thinking blocks that close and tool calls that parse, against the reference's rates."""

from collections.abc import Callable
from dataclasses import dataclass

from quantcheck import _thresholds as thresholds
from quantcheck._checks.generation.symptoms import NO_REFERENCE_FIX
from quantcheck._checks.logits.budget import LOSS_FIX
from quantcheck._metrics.statistics import sign_test
from quantcheck._prompts.replies import State, thinking_state, tool_call_state
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.schemas import schema_state
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Behaviour, Generation, Text


@dataclass(frozen=True, slots=True)
class _Structure:
    """Something that an answer must finish once it begins it, and how to read its state."""

    name: str
    code: str
    fault: str
    read: Callable[[Text, Prompt], State]


_THINKING = _Structure(
    "closed thinking blocks",
    "unclosed-thinking",
    "answers that begin a thinking block never close it",
    lambda answer, _: thinking_state(answer.text, answer.stopped),
)
_CALLS = _Structure(
    "tool calls that parse",
    "broken-tool-calls",
    "answers that call a tool have a call that does not parse",
    lambda answer, prompt: tool_call_state(answer.text, answer.stopped, prompt.tools or []),
)
_SCHEMAS = _Structure(
    "tool calls that fit their schemas",
    "broken-tool-calls",
    "answers whose calls parse name a tool that was not offered, or break its schema",
    lambda answer, prompt: schema_state(answer.text, answer.stopped, prompt.tools or []),
)
_STRUCTURES = (_THINKING, _CALLS, _SCHEMAS)


@dataclass(frozen=True, slots=True)
class _Pair:
    # None when there is no reference.
    reference: State | None
    quantized: State
    # Whether either answer stopped by itself.
    has_stopped: bool


def behaviours(generations: list[Generation], prompts: list[Prompt]) -> list[Behaviour]:
    """Return a row for each structure in use. Answers cut off too soon to tell are not counted."""
    has_tools = any(prompt.tools for prompt in prompts)
    rows = []
    for structure in _STRUCTURES:
        pairs = _pairs(structure, generations, prompts)
        is_used = any({pair.reference, pair.quantized} - {None, "absent"} for pair in pairs)
        if is_used or (pairs and has_tools and structure is _CALLS):
            rows.append(_behaviour(structure, pairs))
    return rows


def structure_problems(generations: list[Generation], prompts: list[Prompt]) -> list[Problem]:
    problems = []
    for structure in _STRUCTURES:
        pairs = _pairs(structure, generations, prompts)
        row = _behaviour(structure, pairs)
        broken = row.quantized_begun - row.quantized_sound
        message = f"{broken} of {row.quantized_begun} {structure.fault}"
        evidence = {"answers": row.quantized_begun, "quantized": broken}
        if row.reference_begun is None or row.reference_sound is None:
            notable = broken >= thresholds.NOTABLE_SHARE * row.quantized_begun > 0
            fix = NO_REFERENCE_FIX
        else:
            notable, fix = _is_worse(pairs), LOSS_FIX
            evidence["reference"] = row.reference_begun - row.reference_sound
            message += f", against {evidence['reference']} of the reference's {row.reference_begun}"
        if notable:
            problems.append(
                Problem(structure.code, f"{message}.", fix, (), "warn", evidence=evidence)
            )
    return problems


def _pairs(
    structure: _Structure, generations: list[Generation], prompts: list[Prompt]
) -> list[_Pair]:
    pairs = []
    for generation in generations:
        prompt = prompts[generation.prompt]
        if prompt.messages is None:
            continue
        has_stopped = generation.quantized.stopped or bool(
            generation.reference and generation.reference.stopped
        )
        reference = (
            _state(structure, generation.reference, prompt, has_stopped)
            if generation.reference
            else None
        )
        pairs.append(
            _Pair(
                reference, _state(structure, generation.quantized, prompt, has_stopped), has_stopped
            )
        )
    return pairs


def _state(structure: _Structure, answer: Text, prompt: Prompt, has_stopped: bool) -> State:
    """Return a structure's state in one answer.

    One that is still open at the token limit is broken only if the other model had room to finish.
    """
    state = structure.read(answer, prompt)
    return "broken" if state == "cut" and has_stopped else state


def _behaviour(structure: _Structure, pairs: list[_Pair]) -> Behaviour:
    after = [pair.quantized for pair in pairs]
    before = [pair.reference for pair in pairs if pair.reference]
    return Behaviour(
        name=structure.name,
        reference_begun=before.count("valid") + before.count("broken") if before else None,
        reference_sound=before.count("valid") if before else None,
        quantized_begun=after.count("valid") + after.count("broken"),
        quantized_sound=after.count("valid"),
    )


def _is_worse(pairs: list[_Pair]) -> bool:
    """Whether QUANT breaks the structure significantly more often than the reference."""
    broken = [
        (pair.reference == "broken", pair.quantized == "broken")
        for pair in pairs
        if pair.has_stopped
    ]
    worse, better = broken.count((False, True)), broken.count((True, False))
    return sign_test(worse, better) < thresholds.SIGNIFICANCE
