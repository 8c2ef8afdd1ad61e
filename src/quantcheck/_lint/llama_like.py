"""Blueprints for the commonest architectures, which spare them the import of torch."""

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._lint.expected_tensors import ExpectedTensors, Shape, from_shapes

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


def llama_like(checkpoint: Checkpoint) -> ExpectedTensors | None:
    """None for another architecture, or a config that leans on its class's defaults."""
    config, size = checkpoint.config, checkpoint.size
    family = str(config.get("model_type"))
    if family not in _CLASSES or config.get("architectures") != [_CLASSES[family]]:
        return None
    vocabulary, hidden, depth, heads = (size(key) or 0 for key in _SIZES)
    kv_heads = size("num_key_value_heads") or (heads if family == "llama" else 0)
    width, expert_width = size("intermediate_size") or 0, size("moe_intermediate_size") or 0
    experts = size("num_experts") or size("num_local_experts") or 0
    is_sparse, dense_layers = family == "qwen3_moe", config.get("mlp_only_layers") or []
    stated = (
        vocabulary,
        hidden,
        depth,
        heads,
        kv_heads,
        width,
        *(experts, expert_width) * is_sparse,
    )
    if not all(stated) or not isinstance(dense_layers, list):
        return None
    head_size = size("head_dim") or (128 if family == "qwen3" else hidden // heads)
    attention = {
        "q_proj": (heads * head_size, hidden),
        "k_proj": (kv_heads * head_size, hidden),
        "v_proj": (kv_heads * head_size, hidden),
        "o_proj": (hidden, heads * head_size),
    }
    biased = list(attention) if config.get("attention_bias") and family != "mistral" else []
    biased = list(attention)[:3] if family == "qwen2" else biased
    biased += list(_mlp(hidden, width)) if family == "llama" and config.get("mlp_bias") else []

    table = (vocabulary, hidden)
    shapes: dict[str, Shape] = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    shapes["model.norm.weight"] = (hidden,)
    for layer in range(depth):
        own: dict[str, Shape] = {f"self_attn.{name}": it for name, it in attention.items()}
        own |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
        if family.startswith("qwen3"):
            own |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head_size,))
        step = size("decoder_sparse_step") or 1
        if is_sparse and layer not in dense_layers and (layer + 1) % step == 0:
            own["mlp.gate"] = (experts, hidden)
            # The last expert stands for them all.
            last = f"mlp.experts.{experts - 1}"
            own |= {f"{last}.{name}": it for name, it in _mlp(hidden, expert_width).items()}
        else:
            own |= {f"mlp.{name}": it for name, it in _mlp(hidden, width).items()}
        for path, shape in own.items():
            shapes[f"model.layers.{layer}.{path}.weight"] = shape
            if path.rpartition(".")[2] in biased:
                shapes[f"model.layers.{layer}.{path}.bias"] = shape[:1]
    expected_tensors = from_shapes(shapes, hidden)
    expected_tensors.optional = {"lm_head.weight"} if config.get("tie_word_embeddings") else set()
    expected_tensors.is_exact = True
    return expected_tensors


def _mlp(hidden: int, width: int) -> dict[str, Shape]:
    return {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
