"""A vLLM plugin that makes healthy weights compute wrongly, as a bad loader or kernel would."""

import torch

MISREAD = "model.layers.1.mlp.down_proj"
WRONG_IN_DECODE = "model.layers.2.self_attn.o_proj"


def register():
    torch.nn.modules.module.register_module_forward_hook(_corrupt)


def _corrupt(module, args, output):
    # Only quantized modules have a scheme, so the reference is left alone.
    name = module.prefix if hasattr(module, "scheme") else None
    if name == MISREAD:
        output[0].mul_(1.4)
    elif name == WRONG_IN_DECODE and len(output[0]) == 3:
        output[0].mul_(-20)
