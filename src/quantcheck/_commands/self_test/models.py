"""Tiny random models, sized so that any number of ranks can share them."""

import json
import math
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from quantcheck._options.flags import EngineFlags

# Every kernel takes heads and groups of this size.
HEAD_SIZE = 64
_LEAST_LAYERS = 4
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "<s>assistant\n"
)


def write_model(folder: Path, flags: EngineFlags, *, has_experts: bool) -> Path:
    """Write a seeded Qwen3, dense or MoE, with a tokenizer of bytes."""
    config = _config(flags, has_experts=has_experts)
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...]) -> Tensor:
        values = torch.randn(shape, generator=generator)
        return (1 + 0.1 * values if len(shape) == 1 else values / shape[1] ** 0.5).bfloat16()

    tensors = {f"{name}.weight": drawn(shape) for name, shape in _shapes(config).items()}
    tensors["model.embed_tokens.weight"] *= config["hidden_size"] ** 0.5
    _byte_tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def _config(flags: EngineFlags, *, has_experts: bool) -> dict[str, Any]:
    ranks = flags.tensor_parallel_size or 1
    heads = math.lcm(4, ranks)
    config = {
        "architectures": ["Qwen3MoeForCausalLM" if has_experts else "Qwen3ForCausalLM"],
        "model_type": "qwen3_moe" if has_experts else "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 128 * heads,
        "hidden_size": HEAD_SIZE * heads,
        "intermediate_size": 128 * heads,
        "num_hidden_layers": max(_LEAST_LAYERS, flags.pipeline_parallel_size or 1),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    experts = {"num_experts": heads, "num_experts_per_tok": 2, "moe_intermediate_size": 128 * ranks}
    return config | experts | {"norm_topk_prob": True} if has_experts else config


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    layer: dict[str, tuple[int, ...]] = {
        f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"
    }
    layer |= {f"self_attn.{part}_norm": (HEAD_SIZE,) for part in "qk"}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    mlps, inner = ["mlp"], config["intermediate_size"]
    if count := config.get("num_experts"):
        mlps, inner = [f"mlp.experts.{n}" for n in range(count)], config["moe_intermediate_size"]
        layer["mlp.gate"] = (count, hidden)
    for mlp in mlps:
        layer |= dict.fromkeys((f"{mlp}.gate_proj", f"{mlp}.up_proj"), (inner, hidden))
        layer[f"{mlp}.down_proj"] = (hidden, inner)
    return {"model.embed_tokens": table, "model.norm": (hidden,), "lm_head": table} | {
        f"model.layers.{index}.{name}": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }


def _byte_tokenizer() -> Any:
    vocab = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.ByteLevelBPETokenizer({token: n for n, token in enumerate(vocab)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )
