"""Tiny random models, for architectures that have no small real one."""

import copy

import torch
import transformers

from zoo import store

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
_MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
_THREE_AXES = {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 64,
}
_DEEP_VISION = _VISION | {"deepstack_visual_indexes": [0]}
_OMNI_VISION = _DEEP_VISION | {"image_size": 128, "apply_vit_abs_pos_embed": True}
_AUDIO = {
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "d_model": 64,
    "output_dim": 128,
    "downsample_hidden_size": 32,
}
# The language model's settings.
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "gemma2": _GROUPED | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": None},
    "phi3": _GROUPED,
    "gpt2": {},
    "qwen3_moe": _GROUPED | _EXPERTS | {"norm_topk_prob": True},
    "qwen2_moe": _GROUPED | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_5": _GROUPED | _DELTA_NET,
    "qwen3_vl": _GROUPED | _THREE_AXES,
    "qwen3_omni_moe": _GROUPED | _EXPERTS | _THREE_AXES | {"tie_word_embeddings": False},
}
# A multimodal wrapper's config, around its language model's.
_WRAPPERS = {
    "qwen3_5": lambda text: {"text_config": text, "vision_config": _VISION},
    "qwen3_vl": lambda text: {"text_config": text, "vision_config": _DEEP_VISION},
    "qwen3_omni_moe": lambda text: {
        "enable_audio_output": False,
        "thinker_config": {
            "text_config": text,
            "vision_config": _OMNI_VISION,
            "audio_config": _AUDIO,
        },
    },
}
# A random model's logits are noise, so its KL says nothing about a format.
ANY_LOSS = ("--max-kl", "1e6")

# A module to break in each. A fault in an expert is placed at the expert.
FAULTY_MODULES = {
    "qwen2": "model.layers.1.self_attn.k_proj",
    "gemma2": "model.layers.1.mlp.gate_proj",
    "phi3": "model.layers.1.mlp.gate_up_proj",
    "gpt2": "transformer.h.1.mlp.c_fc",
    "qwen3_moe": "model.layers.1.mlp.experts.3.down_proj",
    "qwen2_moe": "model.layers.1.mlp.experts.3.down_proj",
    "qwen3_5": "model.language_model.layers.1.linear_attn.in_proj_z",
    "qwen3_vl": "model.language_model.layers.1.self_attn.o_proj",
    "qwen3_omni_moe": "thinker.model.layers.1.self_attn.v_proj",
}


def place_of(module):
    return module.rpartition(".")[0] if ".experts." in module else module


def model(architecture, **settings):
    torch.manual_seed(0)
    settings = _COMMON | ARCHITECTURES[architecture] | settings
    loader = transformers.AutoModelForCausalLM
    if architecture in _WRAPPERS:
        settings, loader = _WRAPPERS[architecture](settings), transformers.AutoModelForMultimodalLM
    config = transformers.AutoConfig.for_model(architecture, **copy.deepcopy(settings))
    made = loader.from_config(config, dtype=torch.bfloat16)
    # Norms start as all ones and biases as zeros, which would hide mistakes with either.
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return made


def build(architecture, folder, **settings):
    model(architecture, **settings).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(store.reference()).save_pretrained(folder)
    return folder
