"""Tiny references as their families are published, where transformers saves them otherwise."""

import re

import torch

# By family: patterns of tensor names, and what the published ones have in their place.
_RENAMED = {
    "deepseek_v4": {
        r"^model\.(hc_head\.hc)?": lambda match: "hc_head" if match[1] else "",
        "embed_tokens": "embed",
        r"attn\.norm\.": "attn.kv_norm.",
    },
    "kimi_k25": {
        r"model\.blocks\.": "model.layers.",
        r"^model\.mm_": "mm_",
        r"encoder\.patch_embed": "patch_embed",
    },
    "kimi_linear": {r"block_sparse_moe\.(?=\w+_proj)": "mlp."},
    "minimax_m3_vl": {r"block_sparse_moe\.(?=fc)": "mlp."},
}


def publish(family, copy):
    """Change a `Copy` of what transformers saved, in place."""
    for pattern, published in _RENAMED.get(family, {}).items():
        copy.tensors = {re.sub(pattern, published, name): one for name, one in copy.tensors.items()}
    if family in _CHANGES:
        _CHANGES[family](copy)


def _deepseek_v4(copy):
    """List the kinds of layer in the published terms, and fill the hash routers' tables."""
    config = copy.config
    rates = config.pop("compress_rates")
    config["compress_ratios"] = [rates.get(kind, 0) for kind in config.pop("layer_types")]
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
    generator, experts = torch.Generator().manual_seed(0), copy.config["n_routed_experts"]
    for name, table in copy.tensors.items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(table), experts, generator=generator).argsort(1)
            table.copy_(order[:, : table.shape[1]])


def _kimi_k2(copy):
    copy.config["model_type"] = "kimi_k2"


def _kimi_k25(copy):
    copy.config["architectures"] = ["KimiK25ForConditionalGeneration"]
    # vLLM's image processor reads its settings here.
    copy.files["processor_config.json"]["image_processor"]["media_proc_cfg"] = {
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "in_patch_limit": 64,
        "in_patch_limit_each_frame": 64,
        "in_patch_limit_video": None,
        "patch_limit_on_one_side": 8,
        "fixed_output_tokens": None,
    }


def _step_3_5(copy):
    """Keep the language model alone, with its config in the published terms."""
    text = copy.config["text_config"]
    kept = ("hidden_size", "intermediate_size", "moe_intermediate_size", "share_expert_dim")
    kept += ("num_hidden_layers", "num_attention_heads", "head_dim", "layer_types", "vocab_size")
    kept += ("max_position_embeddings", "model_type", "dtype", "bos_token_id", "eos_token_id")
    sparse = (str(n) for n, kind in enumerate(text["mlp_layer_types"]) if kind == "sparse")
    copy.config.clear()
    copy.config |= {key: text[key] for key in kept} | {
        "architectures": ["Step3p5ForCausalLM"],
        "num_attention_groups": text["num_key_value_heads"],
        "moe_num_experts": text["n_routed_experts"],
        "moe_top_k": text["num_experts_per_tok"],
        "moe_layers_enum": ",".join(sparse),
        "moe_router_activation": "sigmoid",
        "use_moe": True,
        "use_head_wise_attn_gate": True,
        "tie_word_embeddings": False,
    }
    copy.tensors = {name: one for name, one in copy.tensors.items() if not name.startswith("vi")}


def _suppressed_tokens(copy):
    ends = [copy.config["eoi_token_id"], copy.config["eoa_token_index"]]
    copy.files["generation_config.json"]["suppress_tokens"] = ends


_CHANGES = {
    "deepseek_v4": _deepseek_v4,
    "kimi_k2": _kimi_k2,
    "kimi_k25": _kimi_k25,
    "step3p5": _step_3_5,
    "gemma4_unified": _suppressed_tokens,
}
