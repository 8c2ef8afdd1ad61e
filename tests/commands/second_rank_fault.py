"""A vLLM plugin under which one quantized projection is wrong on tensor-parallel rank 1 only."""

import torch

LAYER = 3
_MODULE = f"model.layers.{LAYER}.mlp.gate_up_proj"


def register():
    torch.nn.modules.module.register_module_forward_hook(_corrupt)


def _corrupt(module, args, output):
    # Only quantized modules have a scheme, so the reference is left alone.
    if hasattr(module, "scheme") and module.prefix == _MODULE and module.tp_rank == 1:
        output[0].mul_(2)
