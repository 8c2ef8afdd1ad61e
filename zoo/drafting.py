"""A draft head for a tiny Qwen3.5, which transformers does not build."""

import re

import torch

_LAYER = "model.language_model.layers"


def with_mtp_head(copy):
    """The model is made to go mostly by the last token, so that a head can foretell it."""
    tensors, text = copy.tensors, copy.config["text_config"]
    for name in tensors:
        if re.fullmatch(rf"{_LAYER}.*\.(o|out|down)_proj\.weight", name):
            tensors[name] = tensors[name] * 1e-4
    last, width = f"{_LAYER}.{text['num_hidden_layers'] - 1}.", text["hidden_size"]
    for name in [it for it in tensors if it.startswith(last)]:
        tensors[name.replace(last, "mtp.layers.0.")] = tensors[name].clone()
    tensors["mtp.fc.weight"] = torch.eye(width, 2 * width, dtype=torch.bfloat16)
    tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"].clone()
    for read in ("embedding", "hidden"):
        tensors[f"mtp.pre_fc_norm_{read}.weight"] = torch.zeros(width, dtype=torch.bfloat16)
    text["mtp_num_hidden_layers"] = 1
