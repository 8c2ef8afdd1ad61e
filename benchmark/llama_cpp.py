"""The small model in llama.cpp: converted, quantized, and compared by its own tool."""

import json
import re
import shutil
import sys
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from benchmark.timing import cost
from zoo import store


class Passes(NamedTuple):
    # The instructions that this build uses, which decide its speed.
    features: str
    scored: int
    seconds: float
    bytes: int


def two_passes(scratch, args, length, chunks):
    perplexity, quantize = (
        shutil.which(f"llama-{name}", path=args.llama_cpp) for name in ("perplexity", "quantize")
    )
    whole, narrow, logits = (scratch / name for name in ("bf16.gguf", "q8_0.gguf", "logits.bin"))
    sys.path.append(str(store.install("gguf", scratch / "gguf")))
    write_gguf(store.reference(), whole)
    cost(quantize, whole, narrow, "Q8_0")
    common = ("-c", length, "--chunks", chunks, "--kl-divergence-base", logits)
    first = cost(perplexity, "-m", whole, "-f", args.text, *common)
    seconds = first.seconds + cost(perplexity, "-m", narrow, "--kl-divergence", *common).seconds
    features = re.findall(r"(\w+) = 1", re.search(r"CPU :.*", first.printed)[0])
    return Passes(" ".join(features), chunks * (length // 2 - 1), seconds, logits.stat().st_size)


def write_gguf(folder, path):
    """For Llama with SmolLM's tokenizer. llama.cpp's packages leave its own converter out."""
    import gguf

    config, tokenizer = (
        json.loads((folder / name).read_text("utf-8")) for name in ("config.json", "tokenizer.json")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    words = tokenizer["model"]["vocab"]
    writer.add_token_list(sorted(words, key=words.get))
    writer.add_token_merges(
        [it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring channels, and transformers a head's two halves.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(name, try_suffixes=[".weight"])
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            bits = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
