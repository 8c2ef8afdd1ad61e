"""Drift in config.json and generation_config.json."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from quantcheck._checkpoint.files import Checkpoint, read_json_object, text_config
from quantcheck._checkpoint.model_settings import (
    FUNCTION_SETTINGS,
    changed_settings,
    drift_advice,
    flagged_drift,
    function_settings,
)
from quantcheck._errors import UnmeasurableError
from quantcheck._lint.loading.generation import SAMPLING
from quantcheck._lint.meta_model import load_config
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Problem
from quantcheck._wording import some

# Exporters write these, and they change nothing that the model computes.
_HARMLESS = (
    *("quantization_config", "compression_config", "transformers_version", "_name_or_path"),
    *("dtype", "torch_dtype", "use_cache", "pad_token_id", "bos_token_id", "eos_token_id"),
)


def config_drift(
    reference: Checkpoint | None, quantized: Checkpoint, *, trust_remote_code: bool
) -> Iterator[Problem]:
    """The settings that change the function, by whether config.json or a flag changed them.

    With no reference, the flags are held to config.json. They may be correcting it, so that warns.
    """
    stored, flags = quantized, quantized.flags.only(roles.CONFIG).names
    if flags:
        saved = read_json_object(quantized.folder / "config.json")
        stored = replace(quantized, config=saved, overrides={}, flags=EngineFlags())
    changed = _changed(reference or stored, quantized, trust_remote_code)
    in_files = _changed(reference or stored, stored, trust_remote_code) if flags else changed
    if own := {key: sides for key, sides in changed.items() if in_files.get(key) == sides}:
        yield Problem("config-drift", *drift_advice(own), evidence={"settings": own})
    if flagged := {key: sides for key, sides in changed.items() if key not in own}:
        drift = flagged_drift(flagged, flags)
        yield drift if reference else replace(drift, severity="warn")


def unjudged_overrides(baseline: Checkpoint, quantized: Checkpoint) -> Iterator[Problem]:
    """The keys that --hf-overrides changes and lint has no rule for. A model may compute by any."""
    judged = (*FUNCTION_SETTINGS, *_HARMLESS, "architectures", "max_position_embeddings")
    keys = [
        key
        for overrides, config in (
            (quantized.overrides, baseline.config),
            (text_config(quantized.overrides), baseline.text_config),
        )
        for key, value in overrides.items()
        if key not in judged
        and value is not text_config(quantized.overrides)
        and value != config.get(key)
    ]
    if keys:
        yield Problem(
            "config-drift",
            f"--hf-overrides changes {some(dict.fromkeys(keys))}, which may change the function.",
            "Run `quantcheck compare` with the flag, which measures it.",
            severity="warn",
            evidence={"flag": "--hf-overrides"},
        )


def context_drift(reference: Checkpoint, quantized: Checkpoint) -> Iterator[Problem]:
    if reference.context and quantized.context and quantized.context != reference.context:
        message = f"The context went from {reference.context:,} tokens to {quantized.context:,}."
        fix = f'Restore "max_position_embeddings": {reference.context} in config.json.'
        yield Problem("defaults-drift", message, fix, severity="warn")


def generation_drift(
    before: dict[str, Any], after: dict[str, Any], tokenizer_stops: tuple[set[int], set[int]]
) -> Iterator[Problem]:
    """Changed stop tokens and sampling defaults.

    `tokenizer_stops` is each tokenizer's own EOS token, which vLLM stops on too.
    """
    stops = _ids(before.get("eos_token_id")) | tokenizer_stops[0]
    stops_now = _ids(after.get("eos_token_id")) | tokenizer_stops[1]
    fix = f'Set "eos_token_id": {sorted(stops)} in generation_config.json.'
    if lost := sorted(stops - stops_now):
        message = f"The reference stops on token {', '.join(map(str, lost))}, and QUANT does not."
        yield Problem("stop-token-lost", message, fix, evidence={"tokens": lost})
    elif added := sorted(stops_now - stops):
        message = f"QUANT stops on token {', '.join(map(str, added))}, and the reference does not."
        yield Problem("defaults-drift", message, fix, severity="warn")
    sampling = (
        {
            key: default if settings.get(key) is None else settings[key]
            for key, default in SAMPLING.items()
        }
        for settings in (before, after)
    )
    if changed := changed_settings(*sampling):
        listed = ", ".join(
            f"{key} from {sides['reference']!s:.40} to {sides['quantized']!s:.40}"
            for key, sides in changed.items()
        )
        message = f"The sampling defaults that vLLM serves with have changed: {listed}."
        fix = "Copy generation_config.json from the reference."
        yield Problem(
            "defaults-drift", message, fix, severity="warn", evidence={"settings": changed}
        )


def _changed(
    reference: Checkpoint, quantized: Checkpoint, trust_remote_code: bool
) -> dict[str, dict[str, Any]]:
    """The settings that differ, as transformers reads them, or as written where it can't."""
    try:
        loaded = (
            load_config(checkpoint, trust_remote_code=trust_remote_code)
            for checkpoint in (reference, quantized)
        )
        texts = [json.dumps(config.get_text_config().to_dict(), default=str) for config in loaded]
        before, after = (function_settings(json.loads(text)) for text in texts)
    except UnmeasurableError:
        before, after = (
            function_settings(_as_written(checkpoint)) for checkpoint in (reference, quantized)
        )
    # A model that was cut keeps the first of its layers' types.
    kinds, kinds_now = before.get("layer_types"), after.get("layer_types")
    if isinstance(kinds, list) and isinstance(kinds_now, list):
        before["layer_types"] = kinds[: len(kinds_now)]
    return changed_settings(before, after)


def _as_written(checkpoint: Checkpoint) -> dict[str, Any]:
    """The text config, normalized for the changes of spelling that re-saving most often makes."""
    config = {key: value for key, value in checkpoint.text_config.items() if key not in _HARMLESS}
    # Where both are there, transformers takes the old spelling.
    old, new = config.pop("rope_scaling", None), config.get("rope_parameters")
    rope = dict(
        next((written for written in (old, new) if isinstance(written, dict) and written), {})
    )
    rope.setdefault("rope_type", rope.get("type", "default"))
    for key in ("rope_theta", "partial_rotary_factor"):
        if (value := config.pop(key, None)) is not None:
            rope.setdefault(key, value)
    hidden_size, heads = checkpoint.size("hidden_size"), checkpoint.size("num_attention_heads")
    if config.get("model_type") == "llama" and hidden_size and heads:
        config = {"head_dim": hidden_size // heads, "mlp_bias": False} | config
    return config | {"rope_parameters": rope}


def _ids(value: Any) -> set[int]:
    return {
        token_id
        for token_id in (value if isinstance(value, list) else [value])
        if isinstance(token_id, int)
    }
