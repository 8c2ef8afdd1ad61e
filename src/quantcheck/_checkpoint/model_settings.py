"""The settings in a config that decide what a model computes."""

import json
from typing import Any

from quantcheck._schema.problems import Problem

# Compared as transformers reads them, so a key that was only renamed or made explicit is equal.
FUNCTION_SETTINGS = (
    "rope_parameters",
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "rope_local_base_freq",
    "rms_norm_eps",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "norm_eps",
    "hidden_act",
    "hidden_activation",
    "activation_function",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "layer_types",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "query_pre_attn_scalar",
    "scale_attn_weights",
    "logit_scale",
    "logits_scaling",
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "scoring_func",
    "n_group",
    "topk_group",
)


def function_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The `FUNCTION_SETTINGS` of a text config, with nested ones flattened to dotted keys."""
    flat: dict[str, Any] = {}
    for key in FUNCTION_SETTINGS:
        value = settings.get(key)
        if isinstance(value, dict):
            # `type` is the old spelling of `rope_type`, and lingers beside it.
            flat |= {f"{key}.{name}": item for name, item in value.items() if name != "type"}
        elif key != "layer_types" or (isinstance(value, list) and _is_mixed(value)):
            flat[key] = value
    return flat


def _is_mixed(layer_types: list[Any]) -> bool:
    return any(kind != "full_attention" for kind in layer_types)


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The keys that differ between two results of `function_settings`, with both values."""
    return {
        key: {"reference": before.get(key), "quantized": after.get(key)}
        for key in dict.fromkeys([*before, *after])
        if before.get(key) != after.get(key)
    }


def drift_advice(changed: dict[str, dict[str, Any]]) -> tuple[str, str]:
    """The message and the fix for settings that config.json changed."""
    fix = f"Restore in config.json: {_listed(changed, 'reference')}."
    if any(key.startswith("rope_parameters.") and "theta" not in key for key in changed):
        fix += ' A "rope_scaling" takes the place of "rope_parameters": change that, or delete it.'
    return f"QUANT's config changes the function: {_listed(changed, 'quantized')}.", fix


def flagged_drift(changed: dict[str, dict[str, Any]], flags: list[str]) -> Problem:
    """The `config-drift` problem for settings that these engine flags changed."""
    names = " with ".join(flags)
    return Problem(
        "config-drift",
        f"{names} changes the function: {_listed(changed, 'quantized')}, in place of "
        f"{_listed(changed, 'reference')}.",
        f"Serve without that part of {names}. If the change is meant, compare with the same flag "
        "in --ref-args.",
        blame="flags",
        evidence={"settings": changed, "flag": flags[0]},
    )


def _listed(changed: dict[str, dict[str, Any]], side: str) -> str:
    return ", ".join(f"{key} = {json.dumps(sides[side])[:60]}" for key, sides in changed.items())
