"""An OpenAI-compatible server's reply, as an Answer and whatever else it says."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantcheck._engines.server.http import RefusedError, ServerFailedError
from quantcheck._engines.server.logprobs import Step, read_steps, well_formed
from quantcheck._prompts import markers
from quantcheck._schema.measurements import Answer

_UNFINISHED = ("error", "abort", "aborted", "cancelled", "canceled")
_MOST_TOKENS = 10**6


@dataclass(frozen=True, slots=True)
class Reply:
    """What the server did not say is None, or empty."""

    answer: Answer
    steps: list[Step]
    # Of each step's token, as the server spells it.
    texts: list[str]
    prompt_ids: list[int] | None
    prompt_tokens: int | None
    cached_tokens: int | None
    prompt_logprobs: Any
    fingerprint: str | None


def read_reply(reply: Any, clean: Callable[[str], str]) -> Reply:
    """Raises ServerFailedError if it says that the server gave up."""
    answer, choice = _read_answer(reply, clean), reply["choices"][0]

    def said(kind: Any, *paths: tuple[Any, ...]) -> Any:
        """At the first of these paths where the reply has such a thing."""
        for value, *keys in paths:
            for key in keys:
                value = value.get(key) if isinstance(value, dict) else None
            if (found := well_formed(value, kind)) is not None:
                return found
        return None

    answer.token_ids = said(list[int], (choice, "token_ids")) or answer.token_ids
    entries = said(list[dict[str, Any]], (choice, "logprobs", "content")) or ()
    texts = said(list[str], (choice, "logprobs", "tokens"))
    prompt_ids = said(list[int], (reply, "prompt_token_ids"), (choice, "prompt_token_ids")) or None
    cached = (reply, "usage", "prompt_tokens_details", "cached_tokens")
    return Reply(
        answer,
        read_steps(choice.get("logprobs")),
        [clean(it) for it in texts or (str(it.get("token")) for it in entries)],
        prompt_ids,
        len(prompt_ids or ()) or said(int, (reply, "usage", "prompt_tokens")) or None,
        said(int, cached, (reply, "timings", "cache_n")),
        choice.get("prompt_logprobs"),
        said(str, (reply, "system_fingerprint")),
    )


def _read_answer(reply: Any, clean: Callable[[str], str]) -> Answer:
    try:
        if reply.get("error") and not reply.get("choices"):
            raise ServerFailedError(clean(json.dumps(reply["error"]))[:300])
        choice = reply["choices"][0]
        if (reason := str(choice.get("finish_reason")).lower()) in _UNFINISHED:
            raise ServerFailedError(f"it ended an answer with the finish reason {reason!r}")
        logprobs = choice.get("logprobs") or {}
        values = logprobs.get("token_logprobs") or [
            it["logprob"] for it in logprobs.get("content") or []
        ]
        count = len(values) or (reply.get("usage") or {}).get("completion_tokens") or 0
        total = sum(math.nan if it is None else float(it) for it in values)
        return Answer(
            prompt=0,
            sampled=False,
            # Most servers give no ids, only how many there were.
            token_ids=[-1] * min(int(count), _MOST_TOKENS),
            text=clean(_marked_text(choice)),
            stopped=reason != "length",
            surprisal=-total / max(len(values), 1) if math.isfinite(total) else math.nan,
        )
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        raise RefusedError("The server does not answer as an OpenAI-compatible one.") from None


def _marked_text(choice: Any) -> str:
    """The answer with markers put back where the server's parsers took them out."""
    message = choice.get("message") or {}
    calls = [_marked_call(call["function"]) for call in message.get("tool_calls") or []]
    said = "\n".join(filter(None, (message.get("content"), choice.get("text"), *calls)))
    # A reasoning model's whole output may be in `reasoning`, with `content` null.
    if thinking := message.get("reasoning") or message.get("reasoning_content"):
        return markers.THINK + thinking + (markers.END_THINK + said if said else "")
    return said


def _marked_call(function: Any) -> str:
    """The arguments stay as they were written, whether they parse or not."""
    arguments = function.get("arguments") or {}
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    name = json.dumps(function.get("name"))
    return f'{markers.CALL}{{"name": {name}, "arguments": {written}}}{markers.END_CALL}'
