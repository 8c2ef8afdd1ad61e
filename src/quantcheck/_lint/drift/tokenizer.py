"""What two tokenizers encode, and what their chat templates render."""

from collections.abc import Iterator
from typing import Any

from quantcheck._errors import DamagedFileError, UnmeasurableError
from quantcheck._lint.loading.tokenizer import COPY, TokenizerFiles, loaded
from quantcheck._lint.skeleton import quietly
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.encode import encode
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts
from quantcheck._schema.problems import Problem
from quantcheck._wording import some

# The keys of tokenizer_config.json that change nothing in what is encoded.
_HARMLESS = ("is_local", "local_files_only", "chat_template", "padding_side")
_USER, _REPLY = (
    {"role": "user", "content": "Is it raining?"},
    {"role": "assistant", "content": "No."},
)
_TOOL = {
    "name": "forecast",
    "description": "Today's weather.",
    "parameters": {"type": "object", "properties": {}},
}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "forecast", "arguments": "{}"}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Dry.", "tool_call_id": "abcdefghi"}
# Each is named by its kind.
_CHATS = (
    Prompt(kind="a question", messages=[_USER]),
    Prompt(kind="a system prompt", messages=[{"role": "system", "content": "Be brief."}, _USER]),
    Prompt(kind="a second turn", messages=[_USER, _REPLY, _USER]),
    Prompt(kind="no thinking", messages=[_USER], chat_template_kwargs={"enable_thinking": False}),
    Prompt(kind="a list of tools", messages=[_USER], tools=_TOOLS),
    Prompt(kind="a tool's result", messages=[_USER, _CALLING, _RESULT], tools=_TOOLS),
)


def tokenizer_drift(
    reference: TokenizerFiles, quantized: TokenizerFiles, *, trust_remote_code: bool
) -> Iterator[Problem]:
    """Raises UnmeasurableError, or DamagedFileError for QUANT's."""
    if not reference.is_present or (
        reference.definition and _rules(reference) == _rules(quantized)
    ):
        return
    try:
        before = loaded(reference, trust_remote_code)
    except DamagedFileError as error:
        raise UnmeasurableError(str(error)) from None
    with quietly():
        differences = list(_differences(before, loaded(quantized, trust_remote_code)))
    if differences:
        message = (
            f"QUANT's tokenizer or chat template treats these differently: {some(differences)}."
        )
        yield Problem("prompt-drift", message, COPY, evidence={"differences": differences})


def _rules(files: TokenizerFiles) -> Any:
    kept = {k: it for k, it in files.definition.items() if k not in ("truncation", "padding")}
    return kept, {k: it for k, it in files.settings.items() if k not in _HARMLESS}, files.template


def _differences(before: Any, after: Any) -> Iterator[str]:
    words, words_now = before.get_vocab(), after.get_vocab()
    if moved := [word for word, number in words.items() if words_now.get(word) != number]:
        yield f"{len(moved):,} of the vocabulary's tokens, such as {min(moved)!r}"
    texts = [it.preview for it in load_prompts(None, PRESETS["standard"])]
    texts.append(" a ".join(before.get_added_vocab()))
    encoded = (it(texts, verbose=False)["input_ids"] for it in (before, after))
    if count := sum(old != new for old, new in zip(*encoded, strict=True)):
        yield f"{count} of {len(texts)} sample texts"
    for chat in _CHATS:
        if (ids := _encoded(chat, before)) is not None and ids != _encoded(chat, after):
            yield f"a chat with {chat.kind}"


def _encoded(chat: Prompt, tokenizer: Any) -> list[int] | None:
    try:
        return encode(chat, tokenizer)
    except Exception:  # The template refuses this kind of chat.
        return None
