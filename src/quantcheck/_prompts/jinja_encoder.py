"""Chats through a model's Jinja template, prepared as vLLM's server prepares them.

This is for lint, and for machines without vLLM. A test holds it to vLLM's own rendering.
"""

import copy
import json
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from quantcheck._errors import UnmeasurableError, describe
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.encoder import TEMPLATE_DATE, ChatRefusedError, Encoder
from quantcheck._prompts.messages import IMAGE_MARK, message_text
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.templates import (
    processor_template,
    template_from_flags,
    tokenizer_folder,
    vllm_renderer,
)

_Message = dict[str, Any]
_PROBE = "What is a quokka?"


class JinjaEncoder(Encoder):
    """An Encoder that needs only transformers."""

    def __init__(self, tokenizer: Any, folder: Path, flags: EngineFlags) -> None:
        super().__init__(tokenizer)
        self._flags, self._flag_template = flags, template_from_flags(flags)
        self._processor_template = processor_template(tokenizer_folder(folder, flags))
        # What vLLM uses in place of a template of the model's, if anything.
        self.vllm_renderer = vllm_renderer(folder, flags, tokenizer)
        # Why vLLM's own renderer could not be used, if it was tried.
        self.why_not_vllm: str | None = None

    @property
    def has_template(self) -> bool:
        return bool(self._flag_template or self._processor_template or self.tokenizer.chat_template)

    @property
    def is_base_model(self) -> bool:
        if self.vllm_renderer:
            raise UnmeasurableError(
                f"vLLM renders this model's chats with {self.vllm_renderer}, and "
                f"{self.why_not_vllm or 'it is not installed'}. Without it, only --prompts of "
                "text or token_ids can be run"
            )
        return not self.has_template

    def with_jinja_template(self) -> "JinjaEncoder":
        """A copy that renders with the Jinja template, whatever vLLM would prefer."""
        other = copy.copy(self)
        other.vllm_renderer = None
        return other

    def template(self, prompt: Prompt) -> str | None:
        if self._flag_template or (self._processor_template and not prompt.tools):
            return self._flag_template or self._processor_template
        named = self.tokenizer.chat_template
        if isinstance(named, dict):
            named = (prompt.tools and named.get("tool_use")) or named.get("default")
        return str(named) if named else None

    def _render(self, prompt: Prompt, date: datetime) -> list[int]:
        if (template := self.template(prompt)) is None:
            raise ChatRefusedError("the model has no chat template for this kind of chat.")
        text = rendered(prompt, self.tokenizer, template, self._flags, date)
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def rendered(
    prompt: Prompt,
    tokenizer: Any,
    template: str,
    flags: EngineFlags,
    date: datetime = TEMPLATE_DATE,
) -> str:
    """Render a chat to text through `template`. Raises ChatRefusedError."""
    format = flags.extra_value("--chat-template-content-format") or "auto"
    as_parts = bool(prompt.images) or format == "openai"
    as_parts = as_parts or (format == "auto" and _takes_parts(template))
    conversation = [_prepared(message, as_parts) for message in prompt.messages or ()]
    if '"developer"' not in template and "'developer'" not in template:
        conversation = _without_developer(conversation)
    tools = [_tool(tool["function"]) for tool in prompt.tools or ()] or None
    kwargs = flags.extra_object("--default-chat-template-kwargs")
    for name, value in (prompt.chat_template_kwargs or {}).items():
        if value not in (None, "auto"):
            kwargs[name] = value
    kwargs |= {"add_generation_prompt": True, "strftime_now": date.strftime}
    try:
        return str(
            tokenizer.apply_chat_template(
                conversation, tools=tools, chat_template=template, tokenize=False, **kwargs
            )
        )
    except Exception as error:  # A template can raise anything.
        raise ChatRefusedError(describe(error)) from error


@cache
def _takes_parts(template: str) -> bool:
    """Whether the template reads content as a list of parts, which is OpenAI's format."""
    from transformers.utils.chat_template_utils import render_jinja_template

    chat: Any = [{"role": "user", "content": [{"type": "text", "text": _PROBE}]}]
    tokens = {"bos_token": "", "eos_token": ""}
    try:
        (text,), _ = render_jinja_template([chat], chat_template=template, **tokens)
    except Exception:  # A template can raise anything.
        return False
    # One that expects a string drops the list, or prints it.
    return _PROBE in text and f"{_PROBE}'}}" not in text and f'{_PROBE}"}}' not in text


def _prepared(message: _Message, as_parts: bool) -> _Message:
    """A message with the keys that vLLM hands a template, and no others."""
    role, content = message["role"], message["content"]
    if as_parts and role != "tool":
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        content = [part if "text" in part else IMAGE_MARK for part in parts]
    prepared = {"role": role, "content": content}
    if role == "assistant":
        if calls := message.get("tool_calls"):
            prepared["tool_calls"] = list(map(_call, calls))
        if (reasoning := message.get("reasoning", message.get("reasoning_content"))) is not None:
            prepared |= {"reasoning": reasoning, "reasoning_content": reasoning}
    elif role == "tool" and "tool_call_id" in message:
        prepared["tool_call_id"] = message["tool_call_id"]
    if "name" in message:
        prepared["name"] = message["name"]
    return prepared


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call for a template, which takes arguments as an object and not as JSON text."""
    arguments = json.loads(call["function"]["arguments"])
    function = {
        "arguments": arguments if isinstance(arguments, dict) else {},
        "name": call["function"]["name"],
    }
    return {"id": call["id"], "function": function, "type": "function"}


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    """A tool's definition with the keys that vLLM hands a template."""
    required = {key: function.get(key) for key in ("name", "description", "parameters")}
    optional = {
        key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None
    }
    return {"type": "function", "function": required | optional}


def _without_developer(messages: list[_Message]) -> list[_Message]:
    """Merge developer messages into a first system message, for a template with no such role."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    rest = [message for message in messages if message["role"] not in ("system", "developer")]
    if rest == messages[1:]:
        return [messages[0] | {"role": "system"}, *rest]
    texts = [message_text(message) for message in messages if message not in rest]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *rest]
