"""Conversations and tools, from the ShareGPT and OpenAI layouts into OpenAI's."""

import json
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._files import parse_json

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}


def plain_key(key: Any) -> str:
    """`Token IDs ` is `token_ids`."""
    return "_".join(str(key).lower().replace("-", " ").split())


def plain_keys(row: dict[Any, Any]) -> dict[str, Any]:
    return {plain_key(key): value for key, value in row.items() if value is not None}


def unpacked(value: Any, name: str, origin: str) -> Any:
    """Tables keep lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise QuantcheckError(f"{origin}: {name} is text that is not JSON ({error}).") from None


def message_text(message: dict[str, Any]) -> str:
    return str(message.get("content") or "")


def parse_messages(value: Any, origin: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise QuantcheckError(f"{origin}: messages must be a list of objects.")
    messages = [_message(message, origin) for message in value]
    # The reference writes the last answer, so one that came with the row makes way for it.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(map(message_text, messages)):
        raise QuantcheckError(f"{origin}: messages has nothing for the model to answer.")
    _number_calls(messages)
    return messages


def parse_tools(value: Any, origin: str) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise QuantcheckError(f"{origin}: tools must be a list of function definitions.")
    return [{"type": "function", "function": _function(it, "tool", origin)} for it in value]


def for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Templates take a call's arguments as an object, where a server takes JSON text."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(arguments)}}
        for call in message.get("tool_calls", ())
        for arguments in [call["function"]["arguments"]]
    ]
    return message | {"tool_calls": calls} if calls else message


def _message(given: dict[Any, Any], origin: str) -> dict[str, Any]:
    message = plain_keys(given)
    role = message.pop("role", message.pop("from", None))
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if not isinstance(role, str) or (content is None and not calls):
        raise QuantcheckError(
            f"{origin}: every message needs a role and content (in ShareGPT, from and value)."
        )
    role = role.strip().lower()
    if role == "function_call":
        role, content, calls = "assistant", None, content
    message = {"role": _ROLES.get(role, role), "content": _content(content, origin)} | message
    if calls := unpacked(calls or None, "a tool call", origin):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, origin) for call in listed]
    return message


def _content(content: Any, origin: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise QuantcheckError(f"{origin}: a message's content must be text.")


def _function(item: Any, name: str, origin: str) -> dict[str, Any]:
    """Out of OpenAI's wrapper, if it is in one."""
    item = unpacked(item, f"a {name}", origin)
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise QuantcheckError(f"{origin}: every {name} needs a function's name.")
    return {key: value for key, value in function.items() if key != "type"}


def _call(call: Any, origin: str) -> dict[str, Any]:
    function = _function(call, "tool call", origin)
    arguments = unpacked(function.get("arguments") or {}, "a tool call's arguments", origin)
    text = json.dumps(arguments, ensure_ascii=False, default=str)
    known = {"id": call["id"]} if isinstance(call, dict) and call.get("id") else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": text}}


def _number_calls(messages: list[dict[str, Any]]) -> None:
    """Servers need each call to have an id, and each result to name its call."""
    waiting: list[Any] = []
    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            # Mistral's template takes exactly nine letters and digits.
            waiting = [it.setdefault("id", f"call{turn:03}{n:02}") for n, it in enumerate(calls)]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
