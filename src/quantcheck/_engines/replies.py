"""An OpenAI-compatible server's reply, as an Answer."""

import json
import math
from collections.abc import Callable
from typing import Any

from quantcheck._engines.http import ServerFailedError
from quantcheck._errors import QuantcheckError
from quantcheck._prompts import markers
from quantcheck._schema.measurements import Answer

_UNFINISHED = ("error", "abort", "aborted", "cancelled", "canceled")
_MOST_TOKENS = 10**6


def read_answer(reply: Any, prompt: int, sampled: bool, clean: Callable[[str], str]) -> Answer:
    """Raises ServerFailedError if it says that the server gave up."""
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
            prompt=prompt,
            sampled=sampled,
            # A server gives no ids, only how many there were.
            token_ids=[-1] * min(int(count), _MOST_TOKENS),
            text=clean(_marked_text(choice)),
            stopped=reason != "length",
            surprisal=-total / max(len(values), 1) if math.isfinite(total) else math.nan,
        )
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        raise QuantcheckError("The server does not answer as an OpenAI-compatible one.") from None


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
