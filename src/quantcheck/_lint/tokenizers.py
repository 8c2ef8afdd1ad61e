"""Every rule on the tokenizer and the chat template."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.hashes import sha256
from quantcheck._checkpoint.model_files import CHAT_TEMPLATES, names_in
from quantcheck._checkpoint.weightless import is_known_absent
from quantcheck._errors import DamagedFileError, UnmeasurableError
from quantcheck._lint.drift.chats import chat_differences
from quantcheck._lint.drift.tokenizer import tokenizer_differences
from quantcheck._lint.loading.tokenizer import (
    COPY,
    TokenizerFiles,
    loaded,
    require_loadable,
    truncation_problems,
)
from quantcheck._lint.meta_model import quietly
from quantcheck._lint.vocabulary import embedding_rows, vocabulary_problems
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.templates import mistral_files, template_from_flags
from quantcheck._schema.problems import Problem
from quantcheck._wording import some


def tokenizer_problems(
    quantized: Checkpoint, ours: TokenizerFiles, theirs: TokenizerFiles | None, flags: EngineFlags
) -> Iterator[Problem]:
    """Check QUANT's tokenizer. Raises UnmeasurableError, or DamagedFileError for QUANT's files."""
    theirs = theirs if theirs and theirs.is_present else None
    if not ours.is_present:
        code = "prompt-drift" if theirs else "damaged-file"
        yield Problem(code, "QUANT has no tokenizer files.", COPY, effect="crash")
        return
    yield from truncation_problems(ours, theirs)
    require_loadable(ours, flags.trusts_code)
    yield from vocabulary_problems(quantized, ours, theirs, flags.trusts_code)
    given = template_from_flags(flags)
    if theirs is None:
        return
    is_replaced = given or template_from_flags(theirs.checkpoint.flags)
    if is_replaced or ours.templates != theirs.templates or not ours.has_the_tokenizer_of(theirs):
        yield from _drift(quantized, ours, theirs, flags)


def _drift(
    quantized: Checkpoint, ours: TokenizerFiles, theirs: TokenizerFiles, flags: EngineFlags
) -> Iterator[Problem]:
    try:
        tokenizer = loaded(theirs, flags.trusts_code)
        before = JinjaEncoder(tokenizer, theirs.checkpoint.folder, _reference_flags(theirs, flags))
    except DamagedFileError as error:
        raise UnmeasurableError(str(error)) from None
    after = JinjaEncoder(loaded(ours, flags.trusts_code), quantized.folder, flags)
    in_files: list[str] = []
    chats, unmeasured = [], None
    with quietly():
        if not ours.has_the_tokenizer_of(theirs):
            in_files += tokenizer_differences(tokenizer, after.tokenizer, embedding_rows(quantized))
            in_files += _mistral_differences(theirs, ours, after)
        try:
            _require_recorded(theirs, ours, after)
            chats = _chat_differences(before, after, flags)
        except UnmeasurableError as error:
            unmeasured = error
    if chats and not in_files and template_from_flags(flags):
        yield Problem(
            "prompt-drift",
            f"--chat-template renders these unlike the reference's template: {some(chats)}.",
            "Serve without --chat-template. If the change is meant, pass --allow prompt-drift.",
            blame="flags",
            evidence={"differences": chats, "flag": "--chat-template"},
        )
    elif differences := in_files + chats:
        message = (
            f"QUANT's tokenizer or chat template treats these differently: {some(differences)}."
        )
        yield Problem("prompt-drift", message, COPY, evidence={"differences": differences})
    if unmeasured:
        raise unmeasured


def _reference_flags(theirs: TokenizerFiles, flags: EngineFlags) -> EngineFlags:
    """QUANT's flags for chats, with the reference's own template unless it was given another."""
    own = theirs.checkpoint.flags
    if template_from_flags(own) not in (None, template_from_flags(flags)):
        return own
    return flags.for_reference().without(("--chat-template",))


def _require_recorded(theirs: TokenizerFiles, ours: TokenizerFiles, after: JinjaEncoder) -> None:
    """Raise UnmeasurableError if a recording left out a file that chats are rendered from."""
    folder, reference = ours.checkpoint.folder, theirs.checkpoint
    names = names_in(folder, CHAT_TEMPLATES)
    if after.vllm_renderer:
        names |= {path.name for path in mistral_files(folder)}
    for name in sorted(names):
        if not ((reference.folder / name).exists() or is_known_absent(reference, name)):
            raise UnmeasurableError(
                f"the recording does not say whether the reference has {name}. Record it again"
            )


def _chat_differences(before: JinjaEncoder, after: JinjaEncoder, flags: EngineFlags) -> list[str]:
    if before.vllm_renderer and after.vllm_renderer:
        # vLLM's code renders from the tokenizer alone, and that has been compared.
        return []
    if before.vllm_renderer and not after.has_template:
        return ["chats, for which QUANT has no template"]
    if template_from_flags(flags) and not before.has_template:
        return []
    for one, other in ((before, after), (after, before)):
        if one.vllm_renderer and not one.has_template:
            raise UnmeasurableError(
                f"vLLM renders one model's chats with {one.vllm_renderer}, and the other's "
                f"{'with a Jinja template' if other.has_template else 'not at all'}. Only "
                "`compare` can hold them to each other"
            )
    return list(chat_differences(before.with_jinja_template(), after.with_jinja_template()))


def _mistral_differences(
    theirs: TokenizerFiles, ours: TokenizerFiles, after: JinjaEncoder
) -> Iterator[str]:
    """Phrases for changes to Mistral's tokenizer file, which also says how a chat is rendered."""
    for path in mistral_files(theirs.checkpoint.folder):
        own = ours.checkpoint.folder / path.name
        if own.is_file() and _content(own) != _content(path):
            yield f"what {path.name} defines"
        elif after.vllm_renderer and not mistral_files(own.parent):
            yield f"chats, since QUANT has no {path.name}"


def _content(path: Path) -> Any:
    return read_json_object(path) if path.suffix == ".json" else sha256(path)
