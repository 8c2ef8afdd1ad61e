"""What two tokenizers encode, and what their chat templates render."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._errors import DamagedFileError, UnmeasurableError, describe
from quantcheck._files import read_text
from quantcheck._lint.problems import some
from quantcheck._lint.skeleton import quietly
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.encode import encode, load_tokenizer
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts
from quantcheck._schema.problems import Problem

_COPY = "Copy the tokenizer files and the chat template from the reference."
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json")
# The keys of tokenizer_config.json that change what is encoded or rendered.
_SETTINGS = ("bos_token", "eos_token", "add_bos_token", "add_eos_token", "split_special_tokens")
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


@dataclass(frozen=True)
class TokenizerFiles:
    """What can be read without transformers, whose import takes seconds."""

    checkpoint: Checkpoint
    is_present: bool
    definition: dict[str, Any]
    settings: dict[str, Any]
    template: Any

    @property
    def vocabulary(self) -> dict[str, Any]:
        model, added = self.definition.get("model"), self.definition.get("added_tokens")
        words = model.get("vocab") if isinstance(model, dict) else None
        if isinstance(words, list):
            words = {
                it[0]: n
                for n, it in enumerate(words)
                if isinstance(it, list) and it and isinstance(it[0], str)
            }
        entries = (it for it in (added if isinstance(added, list) else ()) if isinstance(it, dict))
        extra = {str(it.get("content")): it.get("id") for it in entries}
        return (words if isinstance(words, dict) else {}) | extra

    @property
    def stops(self) -> set[int]:
        token = self.settings["eos_token"]
        found = self.vocabulary.get(token) if isinstance(token, str) else None
        return {found} if isinstance(found, int) else set()


def read_tokenizer(checkpoint: Checkpoint) -> TokenizerFiles:
    def optional(name: str) -> dict[str, Any]:
        path = checkpoint.folder / name
        return read_json_object(path) if path.exists() else {}

    config = optional("special_tokens_map.json") | optional("tokenizer_config.json")
    settings = {key: config.get(key) for key in _SETTINGS}
    settings = {k: it.get("content") if isinstance(it, dict) else it for k, it in settings.items()}
    own_file = checkpoint.folder / "chat_template.jinja"
    template = read_text(own_file) if own_file.is_file() else config.get("chat_template")
    template = template or optional("chat_template.json").get("chat_template")
    is_present = any((checkpoint.folder / name).exists() for name in _FILES)
    return TokenizerFiles(checkpoint, is_present, optional("tokenizer.json"), settings, template)


def truncation_problems(
    files: TokenizerFiles, reference: TokenizerFiles | None
) -> Iterator[Problem]:
    saved = files.definition.get("truncation")
    if isinstance(saved, dict) and not (
        reference and reference.definition.get("truncation") == saved
    ):
        message = (
            f"tokenizer.json cuts every text to {saved.get('max_length')!s:.20} tokens, as "
            "calibration leaves it. Whatever reads that file directly drops the rest of a prompt."
        )
        fix = 'Set "truncation": null in tokenizer.json.'
        yield Problem("tokenizer-truncates", message, fix, severity="fail" if reference else "warn")


def tokenizer_drift(
    reference: TokenizerFiles,
    quantized: TokenizerFiles,
    *,
    is_measured: bool,
    trust_remote_code: bool,
) -> Iterator[Problem]:
    """If the engine `is_measured` on real prompts, only what they might not reach is looked for."""
    if not reference.is_present:
        return
    if not quantized.is_present:
        yield Problem("prompt-drift", "QUANT has no tokenizer files.", _COPY, effect="likely-crash")
        return
    same_words = bool(reference.definition) and reference.vocabulary == quantized.vocabulary
    if (
        same_words
        and reference.template == quantized.template
        and (is_measured or _same_rules(reference, quantized))
    ):
        return
    with quietly():
        before = _load(reference, trust_remote_code, UnmeasurableError)
        after = _load(quantized, trust_remote_code, DamagedFileError)
        differences = list(_differences(before, after))
    if differences:
        message = (
            f"QUANT's tokenizer or chat template treats these differently: {some(differences)}."
        )
        yield Problem("prompt-drift", message, _COPY, evidence={"differences": differences})


def _same_rules(reference: TokenizerFiles, quantized: TokenizerFiles) -> bool:
    def rules(files: TokenizerFiles) -> Any:
        kept = {k: it for k, it in files.definition.items() if k not in ("truncation", "padding")}
        return kept, files.settings

    return bool(rules(reference) == rules(quantized))


def _load(files: TokenizerFiles, trust_remote_code: bool, failure: type[Exception]) -> Any:
    try:
        return load_tokenizer(str(files.checkpoint.folder), trust_remote_code=trust_remote_code)
    except Exception as error:  # Each tokenizer class raises what it likes.
        raise failure(
            f"The tokenizer of {files.checkpoint.source} can't be loaded ({describe(error):.300})."
        ) from None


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
