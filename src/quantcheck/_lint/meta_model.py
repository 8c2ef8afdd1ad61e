"""The tensors that an architecture expects, from a transformers model on the meta device."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import UnmeasurableError, describe
from quantcheck._lint.expected_tensors import ExpectedTensors, from_shapes

# By model type, the classes whose weights in vLLM are known to be exactly transformers'.
_EXACT_IN_VLLM = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}

# The model types that transformers lacks, and that vLLM reads as one that it has.
_READ_AS = {"kimi_k2": "deepseek_v3"}


class ConfigRefusedError(UnmeasurableError):
    """transformers refuses the config, and vLLM reads it through transformers."""


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' warnings, whose advice on generating and training is noise here."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def load_config(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    """Load the config with --hf-overrides applied. Raises UnmeasurableError."""
    import transformers

    family = str(checkpoint.config.get("model_type"))
    loader = transformers.AutoConfig
    if family in _READ_AS:
        loader = transformers.CONFIG_MAPPING[_READ_AS[family]]
    elif family not in transformers.CONFIG_MAPPING and not (
        trust_remote_code and "auto_map" in checkpoint.config
    ):
        own_code = " without --trust-remote-code" if "auto_map" in checkpoint.config else ""
        raise UnmeasurableError(f"the architecture {family:.80} is not known{own_code}")
    try:
        with quietly():
            config = loader.from_pretrained(
                checkpoint.config_folder,
                trust_remote_code=trust_remote_code and family not in transformers.CONFIG_MAPPING,
            )
            return _updated(config, checkpoint.overrides)
    except Exception as error:  # Each config class raises what it likes.
        raise ConfigRefusedError(f"{describe(error):.400}") from None


def _named_class(architectures: Any) -> Any:
    """transformers' model class of this name, which it may spell with underscores. Or None."""
    import transformers

    wanted = str(architectures[0]) if architectures and isinstance(architectures, list) else ""
    spellings = (name for name in transformers.__all__ if name.replace("_", "") == wanted)
    named = getattr(transformers, next(spellings, wanted), None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    return named if is_model else None


def _updated(config: Any, overrides: dict[str, Any]) -> Any:
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and hasattr(getattr(config, key, None), "to_dict")
        setattr(config, key, _updated(getattr(config, key), value) if is_nested else value)
    return config


def meta_model_tensors(checkpoint: Checkpoint, *, trust_remote_code: bool) -> ExpectedTensors:
    """Build the model with no weights, and list its tensors. Raises UnmeasurableError."""
    config = load_config(checkpoint, trust_remote_code=trust_remote_code)
    try:
        with quietly():
            model = _empty_model(config, trust_remote_code)
            spellings = _spellings(model, checkpoint)
    except (KeyError, ZeroDivisionError) as error:
        # An activation or a kind of rope that does not exist, or a size of 0.
        raise ConfigRefusedError(
            f"no model can be built from it ({describe(error):.300})"
        ) from None
    except Exception as error:  # Each model class raises what it likes.
        raise UnmeasurableError(
            f"its tensors can't be worked out ({describe(error):.300})"
        ) from None
    modules = _stored_modules(checkpoint.tensors)
    stored = set(map(canonical, modules))
    expected_tensors = max(spellings, key=lambda spelling: _matches(spelling, stored))
    state = model.state_dict(keep_vars=True)
    first: dict[int, str] = {}
    tied = {name for name, tensor in state.items() if first.setdefault(id(tensor), name) != name}
    tied |= set(getattr(model, "all_tied_weights_keys", None) or ())
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    expected_tensors.optional = set(map(canonical, tied))
    expected_tensors.unsaved = set(map(canonical, buffers - set(state)))
    expected_tensors.tolerated = list(
        getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    )
    usual = _stored_modules(name for name, _ in expected_tensors.tensors.values())
    expected_tensors.module_names = _module_names(model, state, usual | modules)
    exact_class = _EXACT_IN_VLLM.get(str(checkpoint.config.get("model_type")))
    if exact_class:
        expected_tensors.is_exact = checkpoint.config.get("architectures") == [exact_class]
    return expected_tensors


def _stored_modules(tensors: Iterable[str]) -> dict[str, str]:
    """Map these tensors' modules to themselves, and a layer's experts to their first projection."""
    modules: dict[str, str] = {}
    for name in tensors:
        part, module = expert_part(name), name.rpartition(".")[0]
        modules.setdefault(part.fused_name if part else module, part.module if part else module)
    return modules


def _module_names(model: Any, state: dict[str, Any], modules: dict[str, str]) -> dict[str, str]:
    """The new names of the `_stored_modules` that transformers renames as it loads them."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key
    except ImportError:  # They are not public, and no verdict rests on them.
        return {}
    renamings = [
        rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)
    ]
    found = {}
    for stored, projection in modules.items():
        key = f"{projection}.weight"
        if key not in state:
            key = rename_source_key(key, renamings, [], model.base_model_prefix, state)[0]
        before, experts, _ = key.partition(".experts.")
        loaded = f"{before}.experts" if experts else key.rpartition(".")[0]
        if loaded != stored:
            found[stored] = loaded
    return found


def _empty_model(config: Any, trust_remote_code: bool) -> Any:
    import torch
    import transformers

    config.quantization_config = None
    pad, vocab_size = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None)
    # torch's embedding refuses a padding id past its rows, and vLLM's has no use for one.
    if isinstance(pad, int) and isinstance(vocab_size, int) and pad >= vocab_size:
        config.pad_token_id = None
    named = _named_class(config.architectures)
    with torch.device("meta"):
        if named and type(config).__module__.startswith("transformers."):
            return named._from_config(config, attn_implementation="eager")
        if config.architectures and not (trust_remote_code and hasattr(config, "auto_map")):
            raise UnmeasurableError(f"it has no class {config.architectures[0]}")
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=trust_remote_code, attn_implementation="eager"
        )


def _spellings(model: Any, checkpoint: Checkpoint) -> list[ExpectedTensors]:
    """The tensors as transformers saves them, and as it holds them. Checkpoints come in both."""
    state, hidden_size = model.state_dict(), checkpoint.size("hidden_size")
    held = from_shapes({name: tuple(tensor.shape) for name, tensor in state.items()}, hidden_size)
    try:
        from transformers.core_model_loading import revert_weight_conversion

        # One expert shows the spelling, and splitting hundreds takes long.
        few = {name: tensor[:1] if _is_stacked(name) else tensor for name, tensor in state.items()}
        reverted = _as_stored(model, revert_weight_conversion(model, few), checkpoint)
    except Exception:  # It is not a public function, and may go or change.
        return [held]
    saved = from_shapes(
        {name: tuple(tensor.shape) for name, tensor in reverted.items()}, hidden_size
    )
    if len(saved.experts) != len(held.experts):
        raise UnmeasurableError("its experts are saved in a layout that lint does not know")
    counts = {_layer(key): experts.count for key, experts in held.experts.items()}
    for key, experts in saved.experts.items():
        experts.count = counts.get(_layer(key)) or max(counts.values())
    return [saved, held]


def _as_stored(model: Any, saved: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Give each tensor the checkpoint's name for it, where transformers loads both names alike.

    Its renaming can't always be undone, so it saves some tensors under names of no release.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)]
    if not rules:
        return saved

    def loaded(name: str) -> str:
        return canonical(rename_source_key(name, rules, [])[0])

    names = (
        name for name in checkpoint.tensors if not ((part := expert_part(name)) and part.expert)
    )
    stored = {
        loaded(spelling): spelling
        for name in names
        for spelling in (name.rpartition(".")[0] + ".weight", name)
    }
    return {stored.get(loaded(name), name): tensor for name, tensor in saved.items()}


def _is_stacked(name: str) -> bool:
    part = expert_part(name)
    return part is not None and part.expert is None


def _layer(experts: str) -> str:
    return experts.rsplit(".", 2)[0]


def _matches(expected_tensors: ExpectedTensors, stored: set[str]) -> int:
    return len({name.rpartition(".")[0] for name in expected_tensors.tensors} & stored)
