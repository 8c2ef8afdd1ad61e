"""Tiny random models, for architectures that have no small real one."""

import torch
import transformers

from tests.zoo import store

_COMMON = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 256}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "gemma2": _GROUPED | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": None},
    "phi3": _GROUPED,
    "gpt2": {},
    "qwen3_moe": _GROUPED | _EXPERTS | {"norm_topk_prob": True},
    "qwen2_moe": _GROUPED | _EXPERTS | {"shared_expert_intermediate_size": 64},
}


def build(architecture, folder, **settings):
    torch.manual_seed(0)
    settings = _COMMON | ARCHITECTURES[architecture] | settings
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Norms start as all ones and biases as zeros, which would hide mistakes with either.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(store.reference()).save_pretrained(folder)
    return folder
