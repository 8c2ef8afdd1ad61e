"""Tiny Qwen3-VL checkpoints in W4A16 that lose far more on images than on text."""

import re

from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.quantizing import quantized
from zoo import tiny
from zoo.editing import Copy

_GROUP, _LANGUAGE_MODEL = 32, "model.language_model"
# By the place of the loss: what is quantized, and how the names of the modules to blame start.
PLACES = {
    "layer": (
        r".*layers\.(0\.self_attn\.(q|k|v|qkv)|3\.self_attn\.o)_proj",
        f"{_LANGUAGE_MODEL}.layers.0.",
    ),
    "tower": (r".*visual.*(qkv|attn\.proj|linear_fc\d)", "model.visual."),
}


def in_w4a16(copy, pattern):
    """Round the projections that `pattern` matches to W4A16, with no quantizer to start."""
    layout = Layout("int32", 4, _GROUP, codes="weight_packed")
    for name, weight in list(copy.tensors.items()):
        if weight.ndim == 2 and re.fullmatch(rf"{pattern}\.weight", name):
            del copy.tensors[name]
            for leaf, tensor in quantized(weight, layout, weight.dtype).items():
                copy.tensors[name.removesuffix("weight") + leaf] = tensor
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": _GROUP}
    copy.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": [f"re:{pattern}$"], "weights": weights}},
        "ignore": ["lm_head"],
    }


def build(folder, place):
    """Build a reference and its W4A16 copy, which loses at `place`. Return both folders.

    Layer 0 weighs most the channels that only images fill.
    """
    copy = Copy(tiny.build("qwen3_vl", folder / "random", vocab_size=320))
    copy.tensors[f"{_LANGUAGE_MODEL}.embed_tokens.weight"][:, :_GROUP] = 0
    for shard in "qkv":
        weight = copy.tensors[f"{_LANGUAGE_MODEL}.layers.0.self_attn.{shard}_proj.weight"]
        weight[:, :_GROUP] *= 4
        weight[:, _GROUP:] /= 32
    copy.tensors[f"{_LANGUAGE_MODEL}.layers.3.self_attn.o_proj.weight"] /= 16
    reference = copy.save(folder / "reference")
    in_w4a16(copy, PLACES[place][0])
    return reference, copy.save(folder / "quantized")


def budget_between(logits):
    """A KL budget that all prompts together meet with room to spare, and the images do not."""
    images = next(kind["kl_mean"] for kind in logits["by_kind"] if kind["name"] == "image")
    overall = max(logits["kl_mean"], logits["kl_decode"] or 0)
    assert 1.2 * overall < images, (overall, images)
    return (overall + images) / 2
