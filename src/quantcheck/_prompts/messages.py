"""Conversations and tools, from the ShareGPT and OpenAI layouts into OpenAI's."""

import itertools
import json
import math
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._files import parse_json
from quantcheck._prompts.images import Folders, to_data_url
from quantcheck._wording import did_you_mean

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
# What templates read besides a role, content and calls. Data sets add scores and ids of their own.
_KEPT_KEYS = ("name", "tool_call_id", "reasoning", "reasoning_content", "thinking")
_IMAGE_TYPES = ("image_url", "image", "input_image")
_IMAGE_KEYS = ("image_url", "image", "url", "path")
IMAGE_MARK = {"type": "image"}


def plain_key(key: Any) -> str:
    """Normalize a column's name: `Token IDs ` becomes `token_ids`."""
    return "_".join(str(key).lower().replace("-", " ").split())


def plain_keys(row: dict[Any, Any]) -> dict[str, Any]:
    """A row with normalized keys and no missing values.

    A data frame's rows have NaN for missing values, and arrays for lists.
    """
    values = {
        key: value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()
    }
    return {
        plain_key(key): value
        for key, value in values.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def unpacked(value: Any, name: str, origin: str) -> Any:
    """Parse a cell that is JSON text, as tables keep lists and objects. Others pass through."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise QuantcheckError(f"{origin}: {name} is text that is not JSON ({error}).") from None


def message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if "text" in part)
    return str(content)


def message_images(message: dict[str, Any]) -> list[str]:
    """The URLs of a message's images. Content is a list of parts only where it has an image."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    return [part["image_url"]["url"] for part in parts if "image_url" in part]


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def parse_messages(value: Any, origin: str, folders: Folders = ()) -> list[dict[str, Any]]:
    """A conversation as OpenAI messages, without any final assistant turns."""
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise QuantcheckError(f"{origin}: messages must be a list of objects.")
    messages = [_message(message, origin, folders) for message in value]
    # The reference writes the last answer, so one that came with the row makes way for it.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["content"] for message in messages):
        raise QuantcheckError(f"{origin}: messages has nothing for the model to answer.")
    _number_calls(messages)
    return messages


def parse_tools(value: Any, origin: str) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise QuantcheckError(f"{origin}: tools must be a list of function definitions.")
    return [{"type": "function", "function": _function(tool, "tool", origin)} for tool in value]


def _message(raw: dict[Any, Any], origin: str, folders: Folders) -> dict[str, Any]:
    message = plain_keys(raw)
    role = message.get("role", message.get("from"))
    content = message.get("content", message.get("value"))
    calls = message.get("tool_calls") or message.get("function_call")
    if not isinstance(role, str) or (content is None and not calls):
        raise QuantcheckError(
            f"{origin}: every message needs a role and content (in ShareGPT, from and value)."
        )
    role = role.strip().lower()
    if role == "function_call":
        role, content, calls = "assistant", None, content
    role = _role(role, origin, may_be_custom="role" in message)
    kept = {key: message[key] for key in _KEPT_KEYS if key in message}
    message = {"role": role, "content": _content(content, origin, folders)} | kept
    if calls := unpacked(calls or None, "a tool call", origin):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, origin) for call in listed]
    return message


def _role(role: str, origin: str, *, may_be_custom: bool) -> str:
    """OpenAI's name for a role, or an error for one that is likely a mistake.

    Many templates drop a turn whose role they don't know. A few have roles of their own.
    """
    if role in _ROLES:
        return _ROLES[role]
    hint = did_you_mean(role, _ROLES, cutoff=0.75)
    if may_be_custom and role.isascii() and role.isidentifier() and not hint:
        return role
    hint = hint or " Use system, user, assistant or tool."
    raise QuantcheckError(f"{origin}: unknown role {role[:40]!r}.{hint}")


def _content(content: Any, origin: str, folders: Folders) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    listed = content if isinstance(content, list) else [None]
    parts = [_part(part if isinstance(part, dict) else {}, origin, folders) for part in listed]
    return parts if any("text" not in part for part in parts) else message_text({"content": parts})


def _part(part: dict[str, Any], origin: str, folders: Folders) -> dict[str, Any]:
    """One content part in OpenAI's layout, from that layout or from transformers'.

    An image part with no source is a placeholder for the row's `image` column.
    """
    if isinstance(part.get("text"), str) and part.get("type") != "image":
        return {"type": "text", "text": part["text"]}
    if part.get("type", "image_url" if "image_url" in part else None) not in _IMAGE_TYPES:
        raise QuantcheckError(f"{origin}: a message's content must be text or images.")
    sources = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
    return image_part(to_data_url(sources[0], origin, folders)) if sources else dict(IMAGE_MARK)


def _function(item: Any, name: str, origin: str) -> dict[str, Any]:
    """The function of a tool or a tool call, out of OpenAI's wrapper if it is in one."""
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
    """Give each tool call an id, and each result its call's id, as servers require."""
    # Mistral's template takes exactly nine letters and digits.
    fresh = (f"call{number:05}" for number in itertools.count())
    waiting: list[Any] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [call.setdefault("id", next(fresh)) for call in calls]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
