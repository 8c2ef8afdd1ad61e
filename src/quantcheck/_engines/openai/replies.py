"""An OpenAI-compatible server's reply, as an Answer and whatever else it says."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantcheck._engines.openai.http import RefusedError, ServerFailedError, without_surrogates
from quantcheck._engines.openai.logprobs import Step, read_steps, well_formed
from quantcheck._engines.openai.streams import STREAMED
from quantcheck._prompts import markers
from quantcheck._schema.measurements import Answer

# Finish reasons. Any other, such as content_filter, means that the answer is not all the model's.
_STOPPED = (
    *("stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete", "completed"),
    *("tool_calls", "tool_call", "function_call", "tool_use"),
)
_AT_LIMIT = ("length", "max_tokens", "max_output_tokens", "model_length", "repetition")
_FAILED = ("error", "abort", "aborted", "cancelled", "canceled")
_MOST_TOKENS = 10**6


class Parts(NamedTuple):
    """An answer as the server's parsers split it."""

    reasoning: str
    content: str
    # Each call's name, and its arguments as written.
    calls: list[tuple[Any, str]]


@dataclass(frozen=True, slots=True)
class Reply:
    """One completion from a server. What the server did not give is None, or empty."""

    answer: Answer
    steps: list[Step]
    # The text of each step's token, as the server gives it.
    texts: list[str]
    prompt_ids: list[int] | None
    prompt_tokens: int | None
    cached_tokens: int | None
    prompt_logprobs: Any
    fingerprint: str | None
    # The server's parsers took reasoning or tool calls out of the text, or it hid its reasoning.
    is_parsed: bool
    # The finish reason, if the server kept some of the model's answer back.
    withheld: str | None
    parts: Parts
    is_streamed: bool


def read_reply(reply: Any, limit: int, *, are_logits: bool = False) -> Reply:
    """Read a reply to a request for `limit` tokens. Raises ServerFailedError if it was aborted."""
    try:
        choice = reply["choices"][0]
        reasoning, content, calls = _parts(choice)
        reason = str(choice.get("finish_reason") or "").lower()
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        raise RefusedError("The server does not answer as an OpenAI-compatible one.") from None
    if reason in _FAILED:
        raise ServerFailedError(f"it ended an answer with the finish reason {reason!r}")

    def field(kind: Any, *paths: tuple[Any, ...]) -> Any:
        """The value at the first of these paths that holds one of this type."""
        for value, *keys in paths:
            for key in keys:
                value = value.get(key) if isinstance(value, dict) else None
            if (found := well_formed(value, kind)) is not None:
                return found
        return None

    steps = read_steps(choice.get("logprobs"), are_logits=are_logits)
    known = [step.logprob for step in steps if step.logprob is not None]
    # Most servers give no ids, only how many there were.
    count = max(len(steps), field(int, (reply, "usage", "completion_tokens")) or 0)
    token_ids = field(list[int], (choice, "token_ids")) or [-1] * min(count, _MOST_TOKENS)
    # Whatever the reason says, an answer far short of the limit did not end for that.
    is_short = 0 < 2 * len(token_ids) < limit
    is_at_limit = reason in _AT_LIMIT if reason else len(token_ids) >= limit
    answer = Answer(
        prompt=0,
        sampled=False,
        token_ids=token_ids,
        text=without_surrogates(markers.marked(reasoning, content, calls)),
        stopped=is_short or not is_at_limit,
        surprisal=-sum(known) / max(len(known), 1),
        parsed_calls=len(calls) or None,
    )
    entries = field(list[dict[str, Any]], (choice, "logprobs", "content")) or ()
    texts = field(list[str], (choice, "logprobs", "tokens"))
    prompt_ids = field(list[int], (reply, "prompt_token_ids"), (choice, "prompt_token_ids")) or None
    cached = (reply, "usage", "prompt_tokens_details", "cached_tokens")
    thought = field(int, (reply, "usage", "completion_tokens_details", "reasoning_tokens"))
    return Reply(
        answer,
        steps,
        list(map(without_surrogates, texts or (str(entry.get("token")) for entry in entries))),
        prompt_ids,
        len(prompt_ids or ()) or field(int, (reply, "usage", "prompt_tokens")) or None,
        field(int, cached, (reply, "timings", "cache_n")),
        choice.get("prompt_logprobs"),
        field(str, (reply, "system_fingerprint")),
        is_parsed=bool(reasoning or calls or thought),
        withheld=None if reason in ("", *_STOPPED, *_AT_LIMIT) else reason,
        parts=Parts(reasoning, content, calls),
        is_streamed=STREAMED in reply,
    )


def _parts(choice: Any) -> Parts:
    message = choice.get("message") or {}
    content = message.get("content") or message.get("refusal") or choice.get("text")
    reasoning = _text(message.get("reasoning") or message.get("reasoning_content"))
    if isinstance(content, list):
        thoughts = (part.get("thinking") for part in content if isinstance(part, dict))
        reasoning += "".join(map(_text, thoughts))
    calls = [_call(call["function"]) for call in message.get("tool_calls") or []]
    return Parts(without_surrogates(reasoning), without_surrogates(_text(content)), calls)


def _text(content: Any) -> str:
    """The text of a string, a content part, or a list of parts."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        return _text(content.get("text") or content.get("refusal"))
    if not isinstance(content, str | None):
        raise TypeError(content)
    return content or ""


def _call(function: Any) -> tuple[Any, str]:
    arguments = function.get("arguments") or {}
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return function.get("name"), without_surrogates(written)
