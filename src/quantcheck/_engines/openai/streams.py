"""A streamed reply, put together as a client does."""

from typing import Any

# Marks a reply that came as a stream.
STREAMED = "quantcheck_streamed"
_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")


class StreamedReply:
    """The chunks so far. `whole` has them in the layout of a reply that was not streamed."""

    def __init__(self) -> None:
        self._reply: dict[str, Any] = {STREAMED: True}
        self._choice: dict[str, Any] = {}
        self._texts: dict[str, list[Any]] = {}
        self._calls: dict[Any, dict[str, str]] = {}
        self._logprobs: dict[str, list[Any]] = {}
        self._token_ids: list[Any] = []
        self._error: dict[str, Any] | None = None

    def add(self, chunk: Any) -> None:
        """Take one chunk. Raises ValueError if it is not OpenAI's."""
        try:
            if chunk.get("error"):
                self._error = {"error": chunk["error"]}
            self._reply |= {key: value for key, value in chunk.items() if value}
            for choice in (chunk.get("choices") or ())[:1]:
                self._add_choice(choice)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(error) from None

    @property
    def whole(self) -> dict[str, Any]:
        calls = [{"function": function} for function in self._calls.values()]
        joined = {"message": self._texts | {"tool_calls": calls}, "token_ids": self._token_ids}
        choice = self._choice | joined | {"logprobs": self._logprobs}
        return self._error or self._reply | {"choices": [choice]}

    def _add_choice(self, choice: Any) -> None:
        delta = choice.get("delta") or {"content": choice.get("text")}
        for key in filter(delta.get, _TEXTS):
            parts = delta[key] if isinstance(delta[key], list) else [delta[key]]
            self._texts.setdefault(key, []).extend(parts)
        for call in delta.get("tool_calls") or ():
            # A server that sends each call whole may give none an index.
            index = call.get("index", len(self._calls))
            function = self._calls.setdefault(index, {"name": "", "arguments": ""})
            for key in function:
                function[key] += (call.get("function") or {}).get(key) or ""
        for key, values in (choice.get("logprobs") or {}).items():
            self._logprobs.setdefault(key, []).extend(values or ())
        self._token_ids += choice.get("token_ids") or ()
        if choice.get("finish_reason"):
            self._choice["finish_reason"] = choice["finish_reason"]
