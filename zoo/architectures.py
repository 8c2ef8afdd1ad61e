"""Settings that make a tiny model of each family, by transformers' model type."""

COMMON = {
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
_GQA = {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 256}
_PER_TOKEN = {"num_experts_per_tok": 2}
_EXPERTS = _GQA | _PER_TOKEN | {"num_experts": 8, "moe_intermediate_size": 64}
_SHARED = {"shared_expert_intermediate_size": 64}
_LOCAL_EXPERTS = _GQA | _PER_TOKEN | {"num_local_experts": 8, "intermediate_size": 64}
_ROUTED_EXPERTS = _PER_TOKEN | {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
}
_DENSE_FIRST = {"first_k_dense_replace": 3, "num_nextn_predict_layers": 0}
# vLLM's kernels take only the published sizes of MLA's latent.
_MLA = _ROUTED_EXPERTS | _DENSE_FIRST | {"num_key_value_heads": 4, "intermediate_size": 256}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_YARN |= {"rope_theta": 5e4, "mscale": 1.0, "mscale_all_dim": 1.0}
_KIMI = (
    _MLA
    | {"rope_parameters": _YARN}
    | {"q_lora_rank": 128, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
)
# FP8's blocks of 128 divide these.
_WIDE_EXPERTS = _ROUTED_EXPERTS | {"hidden_size": 256, "moe_intermediate_size": 128}
_INDEXER = {"q_lora_rank": 128, "index_n_heads": 2}
_MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
_THREE_AXES = {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_PARTLY_ROTARY = {
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 64}
_GEMMA = _GQA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": None}
_GEMMA_4 = _GQA | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 0,
}
_MULTIPLIERS = {"residual_multiplier": 0.22}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 64,
    "initializer_range": 0.08,
}
_DEEP_VISION = _VISION | {"deepstack_visual_indexes": [0]}
_OMNI_VISION = _DEEP_VISION | {"image_size": 128, "apply_vit_abs_pos_embed": True}
_SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "image_size": 128,
    "patch_size": 16,
    "vision_use_head": False,
}
_AUDIO = {
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "d_model": 64,
    "output_dim": 128,
    "downsample_hidden_size": 32,
}
# The language model's settings, with the most used families first.
ARCHITECTURES = {
    "llama": _GQA,
    "qwen3": _GQA,
    "qwen2": _GQA,
    "qwen3_5_moe": _EXPERTS | _SHARED | _DELTA_NET | _PARTLY_ROTARY,
    "qwen3_5": _GQA | _DELTA_NET | _PARTLY_ROTARY,
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "deepseek_v3": _MLA | {"q_lora_rank": 96, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "glm4_moe": _GQA | _ROUTED_EXPERTS | _DENSE_FIRST | {"use_qk_norm": True},
    "gpt_oss": _LOCAL_EXPERTS | {"head_dim": 64, "max_position_embeddings": 131072},
    "gemma4_text": _GEMMA_4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gemma3": _GEMMA,
    "llama4_text": _LOCAL_EXPERTS | {"num_experts_per_tok": 1, "intermediate_size_mlp": 256},
    "mistral": _GQA,
    "nemotron_h": _GQA
    | {
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
    },
    "minimax_m2": _LOCAL_EXPERTS
    | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_next": _EXPERTS | _SHARED | _DELTA_NET,
    "qwen3_vl": _GQA | _THREE_AXES,
    "qwen3_omni_moe": _EXPERTS | _THREE_AXES | {"tie_word_embeddings": False},
    "mixtral": _LOCAL_EXPERTS,
    "phi3": _GQA,
    "gemma2": _GEMMA,
    "deepseek_v2": _MLA | {"q_lora_rank": None},
    "glm4": _GQA,
    "granite": _GQA | _MULTIPLIERS | {"embedding_multiplier": 12.0, "logits_scaling": 4.0},
    "granitemoe": _LOCAL_EXPERTS | _MULTIPLIERS,
    "granitemoehybrid": _LOCAL_EXPERTS | _MULTIPLIERS | _MAMBA | {"shared_intermediate_size": 64},
    "qwen2_moe": _EXPERTS | _SHARED,
    "cohere2": _GQA,
    "exaone4": _GQA,
    "olmo3": _GQA,
    "olmoe": _EXPERTS | {"intermediate_size": 64, "num_key_value_heads": 4},
    "smollm3": _GQA,
    "ernie4_5_moe": _GQA | {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 64},
    "lfm2": _GQA | {"block_auto_adjust_ff_dim": False, "conv_dim": 128, "block_dim": 128},
    "falcon_h1": _GQA | _MAMBA | {"mamba_d_ssm": 256, "mamba_rms_norm": True},
    "seed_oss": _GQA,
    "starcoder2": _GQA,
    "gpt_neox": {"intermediate_size": 256},
    "gpt2": {},
    "deepseek_v4": _WIDE_EXPERTS
    | {"num_key_value_heads": 1, "head_dim": 128, "q_lora_rank": 128, "o_groups": 2}
    | {"o_lora_rank": 128, "index_n_heads": 2, "index_topk": 16, "num_nextn_predict_layers": 0},
    "kimi_k2": _KIMI | _WIDE_EXPERTS,
    "kimi_k25": _KIMI | {"model_type": "kimi_k2"},
    "kimi_linear": _MLA | {"num_local_experts": 8, "linear_num_heads": 2, "model_max_length": 1024},
    "minimax_m3_vl": _LOCAL_EXPERTS
    | {"dense_intermediate_size": 256, "shared_intermediate_size": 64, "rotary_dim": 16}
    | {"index_n_heads": 2, "index_head_dim": 32},
    "glm_moe_dsa": _MLA | _WIDE_EXPERTS | _INDEXER,
    "glm5_next": _MLA | _WIDE_EXPERTS | _INDEXER | {"linear_num_heads": 2},
    "gemma4_unified": _GQA | {"global_head_dim": 64, "final_logit_softcapping": 30.0},
    "step3p5": _GQA
    | _PER_TOKEN
    | {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
    | {"n_routed_experts": 8, "share_expert_dim": 128},
    "mistral3": _GQA | {"model_type": "ministral3"},
}
# The setting that lists a hybrid's layers, and the pattern that they repeat.
PATTERNS = {
    "nemotron_h": ("layers_block_type", ["linear_attention", "mlp", "full_attention", "mlp"]),
    "lfm2": ("layer_types", ["conv", "full_attention"]),
    "granitemoehybrid": ("layer_types", ["linear_attention", "full_attention"]),
}
# A multimodal wrapper's config, around its language model's.
WRAPPERS = {
    "qwen3_5": lambda text: {"text_config": text, "vision_config": _VISION},
    "qwen3_5_moe": lambda text: {"text_config": text, "vision_config": _VISION},
    "gemma3": lambda text: {
        "text_config": text,
        "vision_config": _SIGLIP,
        "mm_tokens_per_image": 16,
    },
    "gemma4_unified": lambda text: {
        "text_config": text,
        "vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64, "patch_size": 4}
        | {"num_soft_tokens": 70},
    },
    "mistral3": lambda text: {
        "text_config": text,
        "vision_config": _SIGLIP | {"model_type": "pixtral", "head_dim": 32},
        "tie_word_embeddings": False,
    },
    "kimi_k25": lambda text: {
        "text_config": text,
        "vision_config": _SIGLIP | {"pos_emb_height": 8, "pos_emb_width": 8},
        "projection_hidden_size": 64,
        "tie_word_embeddings": False,
    },
    "minimax_m3_vl": lambda text: {
        "text_config": text,
        "vision_config": _SIGLIP,
        "projector_hidden_size": 128,
    },
    "glm5_next": lambda text: {
        "text_config": text,
        "vision_config": _VISION | {"out_hidden_size": 256, "projection_intermediate_size": 64},
    },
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
# transformers has no language model of these types, and builds one as, or within, another.
BUILT_AS = {"kimi_k2": "deepseek_v3", "step3p5": "step3p7"}
STEP_VISION = _SIGLIP
