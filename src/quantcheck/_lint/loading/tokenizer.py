"""The tokenizer's files and the chat template."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._errors import DamagedFileError, UnmeasurableError, describe, explained
from quantcheck._lint.loading.ordinary import TokenizerConfig, fits
from quantcheck._lint.skeleton import quietly
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._schema.problems import Problem

COPY = "Copy the tokenizer files and the chat template from the reference."
_FILES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "*.tiktoken", "tekken.json")
_SPECIAL_TOKENS = "special_tokens_map.json"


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
        token = self.settings.get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        found = self.vocabulary.get(token) if isinstance(token, str) else None
        return {found} if isinstance(found, int) else set()


def read_tokenizer(checkpoint: Checkpoint) -> TokenizerFiles:
    def optional(name: str) -> dict[str, Any]:
        path = checkpoint.folder / name
        return read_json_object(path) if path.exists() else {}

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [it.get("content", it) if isinstance(it, dict) else it for it in value]
        return value.get("content", value) if isinstance(value, dict) else value

    config = optional("tokenizer_config.json")
    settings = {key: plain(it) for key, it in optional(_SPECIAL_TOKENS).items()} | config
    optional("added_tokens.json")
    template, own_file = settings.get("chat_template"), checkpoint.folder / "chat_template.jinja"
    if own_file.is_file():
        with explained(f"Can't read {own_file}", DamagedFileError):
            template = own_file.read_text(encoding="utf-8")
    template = template or optional("chat_template.json").get("chat_template")
    is_present = any(any(checkpoint.folder.glob(pattern)) for pattern in _FILES)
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


def loaded(files: TokenizerFiles, trust_remote_code: bool) -> Any:
    """Raises UnmeasurableError if that would run the checkpoint's code, else DamagedFileError."""
    source = files.checkpoint.source
    try:
        with quietly():
            return load_tokenizer(str(files.checkpoint.folder), trust_remote_code=trust_remote_code)
    except Exception as error:  # Each tokenizer class raises what it likes.
        if isinstance(error, ImportError) or "trust_remote_code" in str(error):
            need = "a package" if isinstance(error, ImportError) else "--trust-remote-code"
            raise UnmeasurableError(f"the tokenizer of {source} needs {need} to load") from None
        raise DamagedFileError(
            f"The tokenizer of {source} can't be loaded ({describe(error):.300})."
        ) from None


def require_loadable(files: TokenizerFiles, trust_remote_code: bool) -> None:
    """Raises as `loaded` does."""
    if _is_ordinary(files):
        return
    template = loaded(files, trust_remote_code).chat_template
    from transformers.utils.chat_template_utils import _compile_jinja_template

    with explained("The chat template is broken", DamagedFileError):
        for text in template.values() if isinstance(template, dict) else filter(None, [template]):
            _compile_jinja_template(text)


def _is_ordinary(files: TokenizerFiles) -> bool:
    import jinja2
    import tokenizers

    folder = files.checkpoint.folder
    if not fits(TokenizerConfig, files.settings) or "added_tokens" not in files.definition:
        return False
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).compile(files.template or "")
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception:  # tokenizers raises nothing narrower.
        return False
    return True
