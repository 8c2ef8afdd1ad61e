"""Mends to the config, the tokenizer and the other small files."""

import filecmp
from typing import Any

from quantcheck._checkpoint import model_files
from quantcheck._checkpoint.files import Checkpoint, read_json_object, text_config
from quantcheck._checkpoint.formats.base import Format
from quantcheck._checkpoint.function import FUNCTION_SETTINGS
from quantcheck._checkpoint.naming import CACHE_SCALE
from quantcheck._checkpoint.weightless import is_known_absent
from quantcheck._errors import DamagedFileError
from quantcheck._repair import UnrepairableError
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema.report import Finding

_GENERATION = "generation_config.json"
# These say how QUANT is stored, which the reference's config can't.
_QUANTS_OWN = ("quantization_config", "compression_config", "tie_word_embeddings", "_size")
_DTYPES = ("dtype", "torch_dtype")


def dtype(draft: CheckpointPatch, finding: Finding, _: Checkpoint | None) -> None:
    configs = draft.configs()
    narrow = [(it, key) for it in configs for key in _DTYPES if "float16" in str(it.get(key))]
    narrow = [(it, key) for it, key in narrow if "bfloat16" not in it[key]]
    if not any(key in it for it in configs for key in _DTYPES):
        narrow = [(configs[0], "dtype")]
    for config, key in narrow:
        config[key] = "bfloat16"
    if narrow:
        draft.note(finding.code, 'Set "dtype": "bfloat16" in config.json.')


def prompt_files(draft: CheckpointPatch, finding: Finding, reference: Checkpoint | None) -> None:
    """Take the reference's tokenizer, chat templates and processor.

    Each goes whole, since a file that is left over may override another. Of one that the reference
    lacks altogether, QUANT keeps its own.
    """
    ours, theirs = draft.checkpoint.folder, needed(reference).folder
    names = model_files.tokenizer_code_files(theirs) - model_files.code_files(ours, "Config|Model")
    tokenizer = (*model_files.TOKENIZER, *model_files.CHAT_TEMPLATES)
    for patterns in (tokenizer, model_files.PROCESSOR):
        if found := model_files.names_in(theirs, patterns):
            names |= found | model_files.names_in(ours, patterns)
    _copy(draft, finding, needed(reference), sorted(names))


def damaged_files(draft: CheckpointPatch, finding: Finding, reference: Checkpoint | None) -> None:
    prompt_files(draft, finding, reference)
    try:
        draft.document(_GENERATION)
    except DamagedFileError:
        defaults(draft, finding, reference)


def defaults(draft: CheckpointPatch, finding: Finding, reference: Checkpoint | None) -> None:
    _copy(draft, finding, needed(reference), [_GENERATION])


def stop_tokens(draft: CheckpointPatch, finding: Finding, reference: Checkpoint | None) -> None:
    reference = needed(reference)
    prompt_files(draft, finding, reference)
    theirs = {"config.json": reference.config}
    if (reference.folder / _GENERATION).is_file():
        theirs[_GENERATION] = read_json_object(reference.folder / _GENERATION)
    for name in filter(lambda it: it in theirs or draft.path(it), ("config.json", _GENERATION)):
        ours, source = draft.document(name), theirs.get(name, reference.config)
        for pair in ((ours, source), (text_config(ours), text_config(source))):
            _restore(draft, finding, name, *pair, ["eos_token_id"])


def truncation(draft: CheckpointPatch, finding: Finding, _: Checkpoint | None) -> None:
    if (tokenizer := draft.document("tokenizer.json")).get("truncation"):
        tokenizer["truncation"] = None
        draft.note(finding.code, 'Set "truncation": null in tokenizer.json.')


def function(draft: CheckpointPatch, finding: Finding, reference: Checkpoint | None) -> None:
    ours, theirs = draft.document("config.json"), needed(reference).config
    changed = {key.rpartition(".")[0] or key for key in finding.evidence.get("settings") or ()}
    # The rotary settings have several spellings, and one that stays would override the rest.
    keys = [
        it for it in FUNCTION_SETTINGS if it in changed or ("rope" in it and "rope" in str(changed))
    ]
    _restore(draft, finding, "config.json", text_config(ours), text_config(theirs), keys)


def refused(
    draft: CheckpointPatch, finding: Finding, reference: Checkpoint | None, format: Format
) -> None:
    """What vLLM refuses for no reason that the weights show."""
    if not format.problems:
        ours, theirs = draft.document("config.json"), needed(reference).config
        pairs = [(ours, theirs), (text_config(ours), text_config(theirs))]
        for own, other in pairs:
            keys = [it for it in own | other if not it.endswith((*_QUANTS_OWN, "_config"))]
            _restore(draft, finding, "config.json", own, other, keys)


def cache(draft: CheckpointPatch, finding: Finding, _: Checkpoint | None) -> None:
    names = list(filter(CACHE_SCALE.search, draft.checkpoint.tensors))
    if names and not draft.dropped.issuperset(names):
        draft.drop(names)
        for config in draft.quantization():
            config |= dict.fromkeys(config.keys() & {"kv_cache_scheme", "kv_cache_quant_algo"})
        said = f"Removed the KV cache's scheme and its {len(names)} scales: it now has 16 bits."
        draft.note(finding.code, said)


def needed(reference: Checkpoint | None) -> Checkpoint:
    if reference is None:
        raise UnrepairableError("it needs the reference")
    return reference


def _copy(
    draft: CheckpointPatch, finding: Finding, reference: Checkpoint, names: list[str]
) -> None:
    """Make these files the reference's. Only one that it is known to lack is deleted."""
    changed = []
    for name in names:
        ours, theirs = draft.path(name), None
        if (reference.folder / name).is_file():
            theirs = reference.folder / name
        elif not is_known_absent(reference, name):
            continue
        if not (filecmp.cmp(ours, theirs, shallow=False) if ours and theirs else ours == theirs):
            draft.copy(name, theirs)
            changed.append(name if theirs else f"no {name}")
    if changed:
        draft.note(finding.code, f"Took the reference's files: {', '.join(changed)}.")


def _restore(
    draft: CheckpointPatch,
    finding: Finding,
    file: str,
    ours: dict[str, Any],
    theirs: dict[str, Any],
    keys: list[str],
) -> None:
    changed = [it for it in keys if (it in ours, ours.get(it)) != (it in theirs, theirs.get(it))]
    for key in changed:
        ours.pop(key, None)
        ours |= {key: theirs[key]} if key in theirs else {}
    if changed:
        draft.note(finding.code, f"Took the reference's {', '.join(changed)} in {file}.")
