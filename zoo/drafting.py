"""An MTP head for a tiny Qwen3.5, which transformers does not build."""

import re

import torch

_LAYER = "model.language_model.layers"


def with_mtp_head(copy):
    """Add an MTP head, and make the model go mostly by its last token so that drafts are right."""
    tensors, text = copy.tensors, copy.config["text_config"]
    for name in tensors:
        if re.fullmatch(rf"{_LAYER}.*\.(o|out|down)_proj\.weight", name):
            tensors[name] = tensors[name] * 1e-4
    last, hidden_size = f"{_LAYER}.{text['num_hidden_layers'] - 1}.", text["hidden_size"]
    for name in [name for name in tensors if name.startswith(last)]:
        tensors[name.replace(last, "mtp.layers.0.")] = tensors[name].clone()
    tensors["mtp.fc.weight"] = torch.eye(hidden_size, 2 * hidden_size, dtype=torch.bfloat16)
    tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"].clone()
    for source in ("embedding", "hidden"):
        tensors[f"mtp.pre_fc_norm_{source}.weight"] = torch.zeros(hidden_size, dtype=torch.bfloat16)
    text["mtp_num_hidden_layers"] = 1
