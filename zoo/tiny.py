"""Tiny random models, for architectures that have no small real one."""

import copy

import tokenizers
import torch
import transformers
from filelock import FileLock

from zoo import store
from zoo.architectures import ARCHITECTURES, BUILT_AS, COMMON, PATTERNS, STEP_VISION, WRAPPERS
from zoo.editing import Copy
from zoo.processors import processor

_TEMPLATE = (
    "{% for it in messages %}<s>{{ it.role }}\n{{ it.content }}</s>{% endfor %}<s>assistant\n"
)
_LOGIT_GAIN = 2.5
_RUNNER_UP_GAIN = 0.7
# Codes to waive for a random model: it loops, writes no words, and can't count after a long text.
UNTRAINED = ("repetition", "word-salad", "long-prompt-diverges")
# A random model's logits are noise, so its KL says nothing about a format.
ANY_LOSS = ("--max-kl", "1e6")

# A module to break in each.
FAULTY_MODULES = {
    "qwen2": "model.layers.1.self_attn.k_proj",
    "gemma2": "model.layers.1.mlp.gate_proj",
    "phi3": "model.layers.1.mlp.gate_up_proj",
    "gpt2": "transformer.h.1.mlp.c_fc",
    "qwen3_moe": "model.layers.1.mlp.experts.3.down_proj",
    "qwen2_moe": "model.layers.1.mlp.experts.3.down_proj",
    "granitemoe": "model.layers.1.block_sparse_moe.output_linear",
    "qwen3_5": "model.language_model.layers.1.linear_attn.in_proj_z",
    "qwen3_vl": "model.language_model.layers.1.self_attn.o_proj",
    "qwen3_omni_moe": "thinker.model.layers.1.self_attn.v_proj",
}


def model(architecture, tokens=None, **settings):
    """Build a seeded random model. `tokens` has the ids that a wrapper's config names."""
    torch.manual_seed(0)
    settings = COMMON | ARCHITECTURES[architecture] | settings
    if architecture in PATTERNS:
        key, pattern = PATTERNS[architecture]
        settings[key] = pattern * (settings["num_hidden_layers"] // len(pattern))
    loader = transformers.AutoModelForCausalLM
    if architecture in WRAPPERS:
        settings, loader = WRAPPERS[architecture](settings), transformers.AutoModelForMultimodalLM
        settings.get("thinker_config", settings).update(tokens or {})
    if architecture == "step3p5":
        settings, loader = (
            {"text_config": settings, "vision_config": STEP_VISION},
            transformers.AutoModelForMultimodalLM,
        )
    built_as = BUILT_AS.get(architecture, architecture)
    config = transformers.AutoConfig.for_model(built_as, **copy.deepcopy(settings))
    made = loader.from_config(config, dtype=torch.bfloat16)
    # Norms start as all ones and biases as zeros, which would hide mistakes with either.
    for parameter in made.state_dict().values():
        is_blank = parameter.ndim == 1 or not (parameter.is_meta or parameter.any())
        if parameter.is_floating_point() and is_blank:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return made


def byte_tokenizer():
    """A byte-level tokenizer with a vocabulary of 259, which needs no download."""
    vocab = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.ByteLevelBPETokenizer({token: n for n, token in enumerate(vocab)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def build(architecture, folder, tokenizer=None, **settings):
    """Save a random model with its tokenizer or processor, and return `folder`."""
    tokens = None
    if architecture in WRAPPERS:
        tokenizer, tokens = processor(architecture, byte_tokenizer())
    model(architecture, tokens, **settings).save_pretrained(folder)
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(store.reference())
    tokenizer.save_pretrained(folder)
    return folder


def llama_and_w4a16(folder):
    """Build, once, an 8-layer Llama and llm-compressor's W4A16 copy of it. Return both folders.

    A random model's logits are too flat for KL to show a fault. These are sharpened until W4A16
    costs about what it costs SmolLM2-135M, so that default budgets and serving checks apply.
    Its greedy answers are ASCII, so that a server's text gives back its tokens.
    """
    reference = folder / "bf16"
    with FileLock(f"{folder}.lock"):
        if not reference.exists():
            sizes = {"num_hidden_layers": 8, "vocab_size": 320, "max_position_embeddings": 2048}
            tokenizer = byte_tokenizer()
            edited = Copy(build("llama", folder / "flat", tokenizer, **sizes))
            edited.multiply("model.norm", _LOGIT_GAIN)
            printable = tokenizer.encode(bytes(range(32, 127)).decode(), add_special_tokens=False)
            _prefer_tokens(edited.tensors["lm_head.weight"], torch.tensor(printable))
            edited.save(reference)
    return reference, store.quantize(reference, {"w4a16": folder / "w4a16"})["w4a16"]


def _prefer_tokens(lm_head, token_ids):
    """Make each other row a weaker copy of one of these, so that greedy decoding never takes it.

    Rows of zeros would have no quantization error, and a top-k estimate of KL would read high.
    """
    others = torch.isin(torch.arange(len(lm_head)), token_ids, invert=True).nonzero().flatten()
    copied = token_ids[torch.arange(len(others)) % len(token_ids)]
    lm_head[others] = _RUNNER_UP_GAIN * lm_head[copied]
