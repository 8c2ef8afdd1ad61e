"""The tokenizer's files and the chat template."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.hashes import sha256
from quantcheck._checkpoint.model_files import CHAT_TEMPLATES, VOCABULARIES, names_in
from quantcheck._errors import DamagedFileError, UnmeasurableError, describe, explained
from quantcheck._lint.meta_model import ConfigRefusedError, load_config, quietly
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._prompts.templates import processor_template
from quantcheck._schema.problems import Problem

COPY = "Copy the tokenizer files and the chat template from the reference."
# What else bears on encoding, where there is a tokenizer.json.
_OTHER_FILES = ("added_tokens.json", "tekken.json", "tokenizer.model.v*", "tokenization*.py")
# The keys of tokenizer_config.json that change nothing in what is encoded.
_HARMLESS = ("is_local", "local_files_only", "chat_template", "padding_side")
_SPECIAL_TOKENS = "special_tokens_map.json"


@dataclass(frozen=True)
class TokenizerFiles:
    """A tokenizer's files as they are written, before transformers interprets them."""

    checkpoint: Checkpoint
    is_present: bool
    definition: dict[str, Any]
    settings: dict[str, Any]
    template: Any
    # What `loaded` gave, by whether it could run the checkpoint's code.
    tokenizers: dict[bool, Any] = field(default_factory=dict, compare=False, repr=False)

    def has_the_tokenizer_of(self, other: "TokenizerFiles") -> bool:
        """Whether the files are so alike that nothing need be loaded to compare them."""
        return bool(self.definition) and self._rules() == other._rules()

    @property
    def templates(self) -> tuple[Any, ...]:
        """A key that is equal for two models with the same chat templates, saved the same way."""
        folder = self.checkpoint.folder
        files = {name: sha256(folder / name) for name in names_in(folder, CHAT_TEMPLATES)}
        files.pop("chat_template.jinja", None)
        return self.template, processor_template(folder), files

    def _rules(self) -> tuple[Any, ...]:
        folder = self.checkpoint.folder
        return (
            {
                key: value
                for key, value in self.definition.items()
                if key not in ("truncation", "padding")
            },
            {key: value for key, value in self.settings.items() if key not in _HARMLESS},
            {name: sha256(folder / name) for name in names_in(folder, _OTHER_FILES)},
        )

    @property
    def vocabulary(self) -> dict[str, Any]:
        model, added = self.definition.get("model"), self.definition.get("added_tokens")
        vocab = model.get("vocab") if isinstance(model, dict) else None
        if isinstance(vocab, list):
            vocab = {
                entry[0]: n
                for n, entry in enumerate(vocab)
                if isinstance(entry, list) and entry and isinstance(entry[0], str)
            }
        entries = (
            entry for entry in (added if isinstance(added, list) else ()) if isinstance(entry, dict)
        )
        extra = {str(entry.get("content")): entry.get("id") for entry in entries}
        return (vocab if isinstance(vocab, dict) else {}) | extra

    @property
    def stops(self) -> set[int]:
        """The id of the tokenizer's own EOS token, if it has one."""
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
            return [
                token.get("content", token) if isinstance(token, dict) else token for token in value
            ]
        return value.get("content", value) if isinstance(value, dict) else value

    config = optional("tokenizer_config.json")
    settings = {key: plain(value) for key, value in optional(_SPECIAL_TOKENS).items()} | config
    # Read only so that a damaged one is named.
    optional("added_tokens.json")
    template, own_file = settings.get("chat_template"), checkpoint.folder / "chat_template.jinja"
    if own_file.is_file():
        with explained(f"Can't read {own_file}", DamagedFileError):
            template = own_file.read_text(encoding="utf-8")
    template = template or optional("chat_template.json").get("chat_template")
    is_present = bool(names_in(checkpoint.folder, (*VOCABULARIES, "*.model")))
    definition = optional("tokenizer.json")
    return TokenizerFiles(checkpoint, is_present, definition, settings, template)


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
    """Load the tokenizer with transformers, once.

    Raises UnmeasurableError if that needs a package or the checkpoint's code, and otherwise
    DamagedFileError.
    """
    if trust_remote_code not in files.tokenizers:
        files.tokenizers[trust_remote_code] = _load(files.checkpoint, trust_remote_code)
    return files.tokenizers[trust_remote_code]


def _load(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    source = checkpoint.source
    try:
        with quietly():
            return _load_despite_config(checkpoint, trust_remote_code)
    except Exception as error:  # Each tokenizer class raises what it likes.
        if isinstance(error, ImportError) or "trust_remote_code" in str(error):
            need = "a package" if isinstance(error, ImportError) else "--trust-remote-code"
            raise UnmeasurableError(f"the tokenizer of {source} needs {need} to load") from None
        raise DamagedFileError(
            f"The tokenizer of {source} can't be loaded ({describe(error):.300})."
        ) from None


def _load_despite_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """Load the tokenizer. AutoTokenizer reads config.json too, whose faults are reported apart."""
    from transformers import AutoTokenizer, PreTrainedConfig

    try:
        load_config(checkpoint, trust_remote_code=trust_remote_code)
    except ConfigRefusedError:
        return AutoTokenizer.from_pretrained(
            checkpoint.folder,
            config=PreTrainedConfig(),
            trust_remote_code=trust_remote_code,
            mistral_format=False,
        )
    except UnmeasurableError:
        pass  # AutoTokenizer does without an architecture that it does not know.
    return load_tokenizer(str(checkpoint.folder), trust_remote_code=trust_remote_code)


def require_loadable(files: TokenizerFiles, trust_remote_code: bool) -> None:
    """Load the tokenizer and compile its chat templates. Raises as `loaded` does."""
    template = loaded(files, trust_remote_code).chat_template
    from transformers.utils.chat_template_utils import _compile_jinja_template

    with explained("The chat template is broken", DamagedFileError):
        for text in template.values() if isinstance(template, dict) else filter(None, [template]):
            _compile_jinja_template(text)
