"""Tool calls that the model makes, and that its server's parser does not hand over."""

from collections.abc import Callable
from typing import Any

from quantcheck import _thresholds as thresholds
from quantcheck._checks.generation.metrics import visible
from quantcheck._lint.flags import blamed_on_flags
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.markers import unmarked
from quantcheck._prompts.replies import after_thinking, tool_call_state
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Generation, Text

_FIX = "Serve with --enable-auto-tool-choice, and the --tool-call-parser for this model's layout."


def parser_problems(
    generations: list[Generation],
    prompts: list[Prompt],
    flags: EngineFlags,
    mask_key: Callable[[str], str],
) -> list[Problem]:
    """Report calls that reach the client as text, or as nothing. It fails if none gets through."""
    read = [answer for answer in generations if answer.quantized.parsed_calls is not None]
    missed = [
        answer
        for answer in read
        if _is_missed(answer.quantized, prompts[answer.prompt].tools or [])
    ]
    parsed = sum(bool(answer.quantized.parsed_calls) for answer in read)
    # Beside calls that parse, one that the reference writes as badly is the model's own slip.
    if parsed:
        missed = [
            answer for answer in missed if answer.reference is None or _calls(answer.reference)
        ]
    if not missed:
        return []
    written = mask_key(after_thinking(missed[0].quantized.text, stopped=True))
    problem = Problem(
        "broken-tool-calls",
        f"The parser takes no call out of {len(missed)} of {len(missed) + parsed} answers that "
        f"make one. One reaches the client as the text {written[:80]!r}.",
        _FIX,
        severity="warn" if parsed else "fail",
        evidence={"answers": len(missed) + parsed, "prompts": [one.prompt for one in missed]},
    )
    parser = flags.only(("--tool-call-parser",))
    return [blamed_on_flags(problem, parser) if parser.names and not parsed else problem]


def _calls(answer: Text) -> bool:
    return answer.parsed_calls != 0


def _is_missed(answer: Text, tools: list[dict[str, Any]]) -> bool:
    """Whether a finished answer made a call, in any layout, and the parser gave none."""
    if answer.parsed_calls or not answer.stopped:
        return False
    if not visible(unmarked(answer.text)):
        return answer.tokens >= thresholds.LEAST_CALL_TOKENS
    if (state := tool_call_state(answer.text, answer.stopped, tools)) != "absent":
        return state == "valid"
    content = after_thinking(answer.text, answer.stopped).strip()
    names = (tool["function"]["name"] for tool in tools)
    return content.startswith(("<", "[", "{")) and any(name in content for name in names)
