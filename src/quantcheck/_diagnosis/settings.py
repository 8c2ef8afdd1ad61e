"""Config and tokenizer changes that alter what the model computes."""

import json
from typing import Any

from quantcheck._diagnosis.case import Case, Draft

# Compared as transformers reads them, so a key that was only renamed or made explicit is equal.
_FUNCTION_SETTINGS = (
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


def config_drift(case: Case) -> list[Draft]:
    if case.manifest is None:
        return []
    before, after = _flat(case.manifest.engine.settings), _flat(case.measured.engine.settings)
    changed = {
        key: {"reference": before.get(key), "quantized": after.get(key)}
        for key in dict.fromkeys([*before, *after])
        if before.get(key) != after.get(key)
    }
    if not changed:
        return []

    def listed(side: str) -> str:
        return ", ".join(f"{key} = {json.dumps(it[side])[:60]}" for key, it in changed.items())

    return [
        Draft(
            "config-drift",
            "fail",
            f"QUANT's config changes the function: {listed('quantized')}.",
            f"Restore in config.json: {listed('reference')}.",
            blame="config",
            evidence={"settings": changed},
        )
    ]


def prompt_drift(case: Case) -> list[Draft]:
    changed = case.measured.reencoded_prompts
    if not changed:
        return []
    return [
        Draft(
            "prompt-drift",
            "fail",
            f"QUANT's tokenizer or chat template encodes {len(changed)} of {len(case.prompts)} "
            "prompts differently from the reference's.",
            "Copy the tokenizer files and the chat template from the reference.",
            blame="config",
            evidence={"prompts": changed},
        )
    ]


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key in _FUNCTION_SETTINGS:
        value = settings.get(key)
        if isinstance(value, dict):
            # `type` is the old spelling of `rope_type`, and lingers beside it.
            flat |= {f"{key}.{name}": it for name, it in value.items() if name != "type"}
        elif key != "layer_types" or set(value or ()) - {"full_attention"}:
            flat[key] = value
    return flat
