"""Chat-template drift: sample chats that two templates render differently."""

import json
from collections.abc import Iterator
from typing import Any

from quantcheck._prompts.encoder import Encoder
from quantcheck._prompts.rows import Prompt

# A template is given these by transformers, so they are no request's to set.
_SET_BY_TRANSFORMERS = (
    "messages",
    "tools",
    "documents",
    "add_generation_prompt",
    "enable_thinking",
)
_MOST_KWARGS = 24


def _message(role: str, content: str, **rest: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **rest}


def _calling(*arguments: dict[str, Any], **rest: Any) -> list[dict[str, Any]]:
    """An assistant's turn with a call for each set of arguments, and then their results."""
    calls = [
        {
            # Mistral's template takes exactly nine letters and digits.
            "id": f"call{number:05}",
            "type": "function",
            "function": {"name": "forecast", "arguments": json.dumps(values)},
        }
        for number, values in enumerate(arguments)
    ]
    results = [_message("tool", "Dry.", tool_call_id=call["id"]) for call in calls]
    return [_message("assistant", "", tool_calls=calls, **rest), *results]


_SYSTEM, _USER = _message("system", "Be brief."), _message("user", "Is it raining?")
_REPLY, _THOUGHT = _message("assistant", "No."), "The sky was clear."
_PROPERTIES = {
    "city": {"type": "string", "description": "Such as Tromsø."},
    "days": {"type": ["integer", "null"], "description": "How far ahead."},
    "unit": {"type": "string", "description": "Of temperature.", "enum": ["C", "F"]},
}
_TOOL = {
    "name": "forecast",
    "description": "The weather.",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["city"]},
}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CITY = {"city": "Oslo"}
_TYPED = {"city": 'Tromsø "N"', "days": 2, "hourly": True, "at": [6.5, "noon"], "wind": {"m": 10}}
_REASONED = [_USER, _REPLY | {"reasoning": _THOUGHT}, _USER]
_REASONED_CALL = _calling(_CITY, reasoning=_THOUGHT)
_WITH_TOOLS = {
    "a list of tools": [_USER],
    "tools and a system prompt": [_SYSTEM, _USER],
    "a tool's result": [_USER, *_calling({})],
    "a null argument": [_USER, *_calling(_CITY | {"days": None})],
    "arguments of each type": [_USER, *_calling(_TYPED)],
    "two calls": [_USER, *_calling(_CITY, _CITY), _REPLY, _USER],
    "reasoning before a call": [_USER, *_REASONED_CALL],
}
# Each is named by its kind.
_CHATS = (
    Prompt(kind="a question", messages=[_USER]),
    Prompt(kind="a system prompt", messages=[_SYSTEM, _USER]),
    Prompt(kind="a second turn", messages=[_USER, _REPLY, _USER]),
    Prompt(
        kind="padded text",
        messages=[_message("user", " Hi\n"), _message("assistant", " Hi "), _USER],
    ),
    Prompt(kind="earlier reasoning", messages=_REASONED),
    Prompt(
        kind="an earlier <think> block",
        messages=[_USER, _message("assistant", f"<think>\n{_THOUGHT}\n</think>\n\nNo."), _USER],
    ),
    Prompt(kind="thinking", messages=[_USER], chat_template_kwargs={"enable_thinking": True}),
    Prompt(kind="no thinking", messages=[_USER], chat_template_kwargs={"enable_thinking": False}),
    *(Prompt(kind=kind, messages=chat, tools=_TOOLS) for kind, chat in _WITH_TOOLS.items()),
)


def chat_differences(before: Encoder, after: Encoder) -> Iterator[str]:
    """Phrases for the chats that `before` takes, and `after` refuses or renders otherwise."""

    def differs(chat: Prompt) -> bool:
        ids = before.try_encode(chat)
        return ids is not None and ids != after.try_encode(chat)

    kinds = [chat.kind for chat in _CHATS if differs(chat)]
    for name in () if kinds else _template_kwargs(before.template(_CHATS[0])):
        switched = (
            chat.model_copy(update={"chat_template_kwargs": {name: value}})
            for chat in _CHATS
            for value in (True, False, "high")
        )
        if any(map(differs, switched)):
            kinds.append(f"{name} set")
    return (f"a chat with {kind}" for kind in kinds)


def _template_kwargs(template: str | None) -> list[str]:
    """The template's variables that a request may set, such as `preserve_thinking`."""
    from jinja2 import TemplateError, meta
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        tree = _compile_jinja_template(template or "").environment.parse(template or "")
    except TemplateError:
        return []
    names = meta.find_undeclared_variables(tree) - {*_SET_BY_TRANSFORMERS}
    return sorted(name for name in names if not name.endswith("_token"))[:_MOST_KWARGS]
