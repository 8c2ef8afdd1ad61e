"""The built-in traffic prompts: tool calls, agents, JSON, code, scripts, reasoning and recall."""

from typing import Any

from quantcheck._options.presets import Preset
from quantcheck._prompts import passphrases
from quantcheck._prompts.encoder import Encoder
from quantcheck._prompts.rows import Prompt, Traffic, parse_row
from quantcheck._prompts.sources import packaged_rows

# The template arguments that turn thinking on and off.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Tokenizers differ at the seams, so a fitted document aims this much short of its limit.
_FIT_MARGIN = 0.98


def traffic_chats(preset: Preset, template_kwargs: dict[str, Any]) -> list[Prompt]:
    """All of a preset's traffic chats. Some set thinking on or off, unless the user has."""
    chats = []
    for number, row in enumerate(packaged_rows("traffic.jsonl", preset), start=1):
        kwargs = template_kwargs
        if "thinking" in row and kwargs.keys().isdisjoint(_THINKING_SWITCHES):
            kwargs = kwargs | dict.fromkeys(_THINKING_SWITCHES, row["thinking"])
        prompt = parse_row(row, f"built-in traffic prompt {number}", template_kwargs=kwargs)
        built_in = {"cut_to": preset.longest_prompt, "traffic": Traffic(**row["traffic"])}
        chats.append(prompt.model_copy(update=built_in))
    return chats


def supported_traffic(
    encoder: Encoder, preset: Preset, template_kwargs: dict[str, Any], context: int | None
) -> list[Prompt]:
    """The traffic prompts that a model's template renders whole, and that fit its context."""
    found = []
    for chat in [] if encoder.is_base_model else traffic_chats(preset, template_kwargs):
        chat = _with_read_switches(encoder, chat, template_kwargs)
        ids = encoder.try_encode(chat)
        if ids is None or (context and len(ids) + preset.max_new_tokens >= context):
            continue
        changed = filter(None, (without_tools(chat), with_longer_results(chat)))
        if all(encoder.try_encode(other) != ids for other in changed):
            found.append(chat)
    return found


def recall_prompt(encoder: Encoder, tokens: int) -> Prompt | None:
    """The passphrase document, about as long as fits in this many tokens. None if none does."""

    def document(words: int) -> Prompt:
        text, origin = passphrases.document(words), "the built-in passphrase document"
        return Prompt(origin=origin, kind=passphrases.KIND, text=text, traffic=Traffic())

    words = tokens
    while words >= passphrases.FEWEST_WORDS:
        if (length := len(encoder.encode(document(words)))) <= tokens:
            return document(words).model_copy(update={"cut_to": tokens})
        words = int(_FIT_MARGIN * words * tokens / length)
    return None


def without_tools(chat: Prompt) -> Prompt | None:
    """The chat with no tools on offer, or None if it has none."""
    return chat.model_copy(update={"tools": None}) if chat.tools else None


def with_longer_results(chat: Prompt) -> Prompt | None:
    """The chat with each tool's result made longer, or None if it has none."""
    messages = [
        message | {"content": f'{{"result": {message["content"]}, "is_complete": true}}'}
        if message["role"] == "tool"
        else message
        for message in chat.messages or ()
    ]
    return chat.model_copy(update={"messages": messages}) if messages != chat.messages else None


def with_template_kwargs(chat: Prompt, template_kwargs: dict[str, Any]) -> Prompt:
    return chat.model_copy(update={"chat_template_kwargs": template_kwargs or None})


def _with_read_switches(encoder: Encoder, chat: Prompt, users: dict[str, Any]) -> Prompt:
    """The chat with the user's template arguments, and a thinking switch only if it is heeded."""
    plain = with_template_kwargs(chat, users)
    unheeded = (None, encoder.try_encode(plain))
    for name, value in (chat.chat_template_kwargs or {}).items():
        switched = with_template_kwargs(chat, users | {name: value})
        if name not in users and encoder.try_encode(switched) not in unheeded:
            return switched
    return plain
