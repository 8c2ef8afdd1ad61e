"""Fixes to config.json, the tokenizer and the other files that hold no weights."""

import filecmp
from typing import Any

from quantcheck._checkpoint import model_files
from quantcheck._checkpoint.files import Checkpoint, read_json_object, text_config
from quantcheck._checkpoint.formats.base import Format
from quantcheck._checkpoint.model_settings import FUNCTION_SETTINGS
from quantcheck._checkpoint.naming import CACHE_SCALE
from quantcheck._checkpoint.weightless import is_known_absent
from quantcheck._checks.scales.stored import stored_scales
from quantcheck._errors import DamagedFileError
from quantcheck._repair import UnrepairableError
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema.report import Finding

_GENERATION_CONFIG = "generation_config.json"
# A key with one of these endings is a nested config, or says how QUANT is stored, which the
# reference's config can't.
_NOT_COPIED = ("_config", "tie_word_embeddings", "_size")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def set_bfloat16(patch: CheckpointPatch, finding: Finding, _: Checkpoint | None) -> None:
    """Declare bfloat16 wherever config.json says float16, or at its top if it has no dtype."""
    configs = patch.configs()
    declared = [(config, key) for config in configs for key in _DTYPE_KEYS if key in config]
    to_set = [
        (config, key)
        for config, key in declared
        if "float16" in str(config[key]) and "bfloat16" not in config[key]
    ]
    if not declared:
        to_set = [(configs[0], "dtype")]
    for config, key in to_set:
        config[key] = "bfloat16"
    if to_set:
        patch.log(finding.code, 'Set "dtype": "bfloat16" in config.json.')


def copy_prompt_files(
    patch: CheckpointPatch, finding: Finding, reference: Checkpoint | None
) -> None:
    """Take the reference's tokenizer, chat templates and processor.

    Each is replaced whole, since a file that is left over may override another. If the reference
    lacks one altogether, QUANT keeps its own.
    """
    reference = _required(reference)
    ours, theirs = patch.checkpoint.folder, reference.folder
    names = model_files.tokenizer_code_files(theirs) - model_files.code_files(ours, "Config|Model")
    tokenizer = (*model_files.TOKENIZER, *model_files.CHAT_TEMPLATES)
    for patterns in (tokenizer, model_files.PROCESSOR):
        if found := model_files.names_in(theirs, patterns):
            names |= found | model_files.names_in(ours, patterns)
    _copy_files(patch, finding, reference, sorted(names))


def replace_damaged_files(
    patch: CheckpointPatch, finding: Finding, reference: Checkpoint | None
) -> None:
    """Take the reference's prompt files, and its generation config if QUANT's can't be read."""
    copy_prompt_files(patch, finding, reference)
    try:
        patch.json_file(_GENERATION_CONFIG)
    except DamagedFileError:
        copy_generation_config(patch, finding, reference)


def copy_generation_config(
    patch: CheckpointPatch, finding: Finding, reference: Checkpoint | None
) -> None:
    _copy_files(patch, finding, _required(reference), [_GENERATION_CONFIG])


def copy_stop_tokens(
    patch: CheckpointPatch, finding: Finding, reference: Checkpoint | None
) -> None:
    """Take the reference's prompt files, and its `eos_token_id` in each config."""
    reference = _required(reference)
    copy_prompt_files(patch, finding, reference)
    sources = {"config.json": reference.config}
    if (reference.folder / _GENERATION_CONFIG).is_file():
        sources[_GENERATION_CONFIG] = read_json_object(reference.folder / _GENERATION_CONFIG)
    elif patch.path(_GENERATION_CONFIG):
        sources[_GENERATION_CONFIG] = reference.config
    for name, source in sources.items():
        config = patch.json_file(name)
        for ours, theirs in ((config, source), (text_config(config), text_config(source))):
            _copy_keys(patch, finding, name, ours, theirs, ["eos_token_id"])


def unset_truncation(patch: CheckpointPatch, finding: Finding, _: Checkpoint | None) -> None:
    if (tokenizer := patch.json_file("tokenizer.json")).get("truncation"):
        tokenizer["truncation"] = None
        patch.log(finding.code, 'Set "truncation": null in tokenizer.json.')


def copy_model_settings(
    patch: CheckpointPatch, finding: Finding, reference: Checkpoint | None
) -> None:
    """Take the reference's value of each config setting that the finding says has drifted."""
    ours, theirs = patch.json_file("config.json"), _required(reference).config
    drifted = {key.rpartition(".")[0] or key for key in finding.evidence.get("settings") or ()}
    # The RoPE settings have several spellings, and one that stays would override the rest.
    has_rope = any("rope" in key for key in drifted)
    keys = [key for key in FUNCTION_SETTINGS if key in drifted or (has_rope and "rope" in key)]
    _copy_keys(patch, finding, "config.json", text_config(ours), text_config(theirs), keys)


def replace_rejected_config(
    patch: CheckpointPatch, finding: Finding, reference: Checkpoint | None, format: Format
) -> None:
    """Take the reference's settings, if vLLM rejects the config but not for its quantization."""
    if format.problems:
        return
    config, source = patch.json_file("config.json"), _required(reference).config
    for ours, theirs in ((config, source), (text_config(config), text_config(source))):
        keys = [key for key in ours | theirs if not key.endswith(_NOT_COPIED)]
        _copy_keys(patch, finding, "config.json", ours, theirs, keys)


def unquantize_kv_cache(patch: CheckpointPatch, finding: Finding, _: Checkpoint | None) -> None:
    """Remove the KV cache's scheme from the config, and its scales from the weights."""
    tensors = patch.checkpoint.tensors
    for_cache = {scale.name for scale in stored_scales(tensors) if scale.scaled != "inputs"}
    names = [name for name in tensors if name in for_cache or CACHE_SCALE.search(name)]
    if names and not patch.dropped.issuperset(names):
        patch.drop_tensors(names)
        for config in patch.quantization_configs():
            config |= dict.fromkeys(config.keys() & {"kv_cache_scheme", "kv_cache_quant_algo"})
            _unset_quark_cache(config)
        patch.log(
            finding.code,
            f"Removed the KV cache's scheme and its {len(names)} scales: it now has 16 bits.",
        )


def _unset_quark_cache(config: dict[str, Any]) -> None:
    """Quark declares the cache's scheme as that of k_proj's and v_proj's outputs."""
    export, layers = config.get("export") or {}, config.get("layer_quant_config") or {}
    for pattern in export.get("kv_cache_group") or ():
        layers.get(pattern, {})["output_tensors"] = None
        export["kv_cache_group"] = []
        config["kv_cache_quant_config"] = {}


def _required(reference: Checkpoint | None) -> Checkpoint:
    if reference is None:
        raise UnrepairableError("it needs the reference")
    return reference


def _copy_files(
    patch: CheckpointPatch, finding: Finding, reference: Checkpoint, names: list[str]
) -> None:
    """Make these files the reference's. Only one that it is known to lack is deleted."""
    changed = []
    for name in names:
        ours, theirs = patch.path(name), None
        if (reference.folder / name).is_file():
            theirs = reference.folder / name
        elif not is_known_absent(reference, name):
            continue
        if not (filecmp.cmp(ours, theirs, shallow=False) if ours and theirs else ours == theirs):
            patch.replace_file(name, theirs)
            changed.append(name if theirs else f"no {name}")
    if changed:
        patch.log(finding.code, f"Took the reference's files: {', '.join(changed)}.")


def _copy_keys(
    patch: CheckpointPatch,
    finding: Finding,
    file: str,
    ours: dict[str, Any],
    theirs: dict[str, Any],
    keys: list[str],
) -> None:
    """Give `ours` the reference's value for each key, and delete a key that the reference lacks."""
    changed = [
        key for key in keys if (key in ours, ours.get(key)) != (key in theirs, theirs.get(key))
    ]
    for key in changed:
        ours.pop(key, None)
        if key in theirs:
            ours[key] = theirs[key]
    if changed:
        patch.log(finding.code, f"Took the reference's {', '.join(changed)} in {file}.")
