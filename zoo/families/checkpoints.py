"""A family's tiny model, its quantized copy, and that copy with each kind of tensor corrupted."""

import random
import re
import shutil
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from quantcheck._checkpoint.auxiliary import auxiliary_part
from zoo import shipped, store, tiny
from zoo.editing import Copy
from zoo.families import published

FOLDER = store.ROOT / ".cache/families"
LAYERS = 12
# As recipes have it: lm_head, towers, routers and DeltaNet's gates stay in 16 bits.
IGNORED = r"re:.*(lm_head|embed_out|router.*|gate|in_proj_[ab]|in_proj_ba)$"
TOWERS = r"re:.*(visual|vision_tower|audio_tower)\..*"
RECIPES = defaultdict(
    lambda: "w8a8",
    # llm-compressor leaves GPT-2's transposed projections alone.
    gpt2="gptq-export",
    gpt_oss="native-mxfp4",
    mistral="w4a16",
    # vLLM's int8 kernel for CPUs drops a weight that latent attention needs.
    deepseek_v3="fp8",
    deepseek_v2="fp8",
    # With AVX2 alone, that kernel is off by 13% in one Mamba projection, and is rightly blamed.
    nemotron_h="fp8",
    # It is published in FP8.
    minimax_m2="fp8",
)
# These are rounded here, into the format that their publishers ship.
SHIPPED = {
    "deepseek_v4": shipped.deepseek_v4,
    "kimi_k2": shipped.block_fp8,
    "kimi_k25": shipped.int4_experts,
    "kimi_linear": shipped.mxfp4_experts,
    "minimax_m3_vl": shipped.mxfp8,
    "glm_moe_dsa": shipped.block_fp8,
    "glm5_next": shipped.block_fp8,
    "gemma4_unified": shipped.int4,
    "step3p5": shipped.block_fp8,
    "mistral3": shipped.static_fp8,
    "hyper-connections": shipped.block_fp8,
    "attention-residuals": shipped.mxfp4_experts,
    "split-layers": shipped.block_fp8,
}
# Their classes in vLLM need a GPU, or AMX, so `lint --reference` checks their files alone.
FILES_ONLY = ("deepseek_v4", "kimi_linear", "minimax_m3_vl", "glm_moe_dsa", "glm5_next")
# The CPU build of 0.32 does not start once this one's image processor is imported.
RELEASES = {"kimi_k25": "0.36"}
# Models of our own, which pass their state as classes do that need a GPU: zoo/layer_states.py.
STAND_INS = {
    state: ("qwen3_moe", {"layer_state": state, "moe_intermediate_size": 128, "head_dim": 64})
    for state in ("hyper-connections", "attention-residuals", "split-layers")
}
# These are saved under other names than they were published with, and then don't load.
RENAMED = {
    "minimax_m2": {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "gemma3": {r"vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
}
GAIN = 1.5
# An FP8 activation scale is harmless until its smallest step passes the activations.
ACTIVATION_GAIN = 4096


def build(family):
    """Build, once, a family's reference and its quantized copy. Return both folders."""
    if family in SHIPPED:
        return build_shipped(family, FOLDER / family, LAYERS)
    reference, recipe = FOLDER / family / "reference", RECIPES[family]
    if not (reference / "tokenizer.json").exists():
        tokenizer = tiny.byte_tokenizer()
        tiny.build(family, reference, tokenizer, vocab_size=512, num_hidden_layers=LAYERS)
    options = ["--ignore", IGNORED, "--ignore", TOWERS]
    quantized = store.quantize(reference, {recipe: reference.with_name(recipe)}, None, options)
    # AutoRound declares float16, which is rightly warned of.
    config = quantized[recipe] / "config.json"
    config.write_text(config.read_text().replace('"float16"', '"bfloat16"'))
    for pattern, name in RENAMED.get(family, {}).items():
        for folder in (reference, quantized[recipe]):
            _rename(folder, partial(re.sub, pattern, name))
    return reference, quantized[recipe]


def build_shipped(family, folder, layers):
    """Build, once, a family's reference as it is published, and a copy in its shipped format."""
    reference, quantized = folder / "reference", folder / SHIPPED[family].__name__
    if not quantized.exists():
        with tempfile.TemporaryDirectory() as scratch:
            architecture, settings = STAND_INS.get(family, (family, {}))
            sizes = {"vocab_size": 512, "num_hidden_layers": layers} | settings
            copy = Copy(tiny.build(architecture, Path(scratch), tiny.byte_tokenizer(), **sizes))
            published.publish(family, copy)
            shutil.rmtree(reference, ignore_errors=True)
            copy.save(reference)
            SHIPPED[family](copy)
            copy.save(quantized)
    return reference, quantized


def _rename(folder, renamed):
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(renamed(config.read_text()))
    tensors = {renamed(name): tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors, weights, {"format": "pt"})


def rounds(quantized, seed):
    """Choose one tensor of each kind, and sort them into lists that have at most one to a layer.

    The tensors outside the language model's layers count as a layer of their own.
    """
    by_kind, rng = defaultdict(list), random.Random(seed)
    for name, tensor in sorted(Copy(quantized).tensors.items()):
        if not _bytes(_corrupt(name, tensor)).equal(_bytes(tensor)):
            by_kind[re.sub(r"\.\d+\.", ".N.", name)].append(name)
    found = []
    # The kinds that fewest layers have choose first.
    for names in sorted(by_kind.values(), key=lambda names: len(set(map(layer_of, names)))):
        rng.shuffle(names)
        free = (
            (by_layer, name)
            for by_layer in [*found, {}]
            for name in names
            if layer_of(name) not in by_layer
        )
        taken, name = next(free)
        if not taken:
            found.append(taken)
        taken[layer_of(name)] = name
    return [list(by_layer.values()) for by_layer in found]


def save_corrupted(quantized, names, folder):
    copy = Copy(quantized)
    copy.tensors |= {name: _corrupt(name, copy.tensors[name]) for name in names}
    return copy.save(folder)


def _bytes(tensor):
    return tensor.flatten().view(torch.uint8)


def _corrupt(name, tensor):
    """Multiply a float tensor by GAIN, or reverse the rows of integer or FP8 codes."""
    if name.endswith(".activation_scale"):
        return tensor * ACTIVATION_GAIN
    if tensor.element_size() == 1:
        return tensor.view(torch.uint8).flip(0).view(tensor.dtype)
    return tensor * GAIN if tensor.is_floating_point() else tensor.flip(0)


def layer_of(name):
    """A tensor's layer: its index, its own name in an auxiliary module, or None outside both."""
    if auxiliary_part(name):
        # Lint compares an unquantized tower tensor by tensor, so one can't hide another.
        return name
    match = re.search(r"\.(\d+)\.", name)
    return match and int(match[1])
