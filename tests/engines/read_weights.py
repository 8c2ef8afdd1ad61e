"""Load checkpoints in real vLLM, and save each projection's weights as its kernel applies them.

python -m tests.engines.read_weights OUT_FOLDER CHECKPOINT...
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._engines.interface import Launch
from quantcheck._engines.vllm.adapter import VllmAdapter
from quantcheck._engines.vllm.engine import VllmEngine
from quantcheck._hooks.structure import find_structure
from quantcheck._options.flags import EngineFlags


def weights_in(worker):
    adapter = VllmAdapter(worker.model_runner, None)
    weights = {}
    for projection in find_structure(adapter).projections.values():
        if not hasattr(projection.module, "dequantized"):
            continue
        identity = torch.eye(projection.linear.in_features, dtype=adapter.dtype)
        for site, outputs in zip(projection.sites, projection.linear.apply(identity), strict=True):
            weights[f"model.layers.{site}"] = outputs.T.contiguous()
    for name, module in adapter.text_model.named_modules():
        kernel = getattr(getattr(module, "quant_method", None), "experts_cls", None)
        for expert, ((both, *_), (down, *_)) in enumerate(getattr(kernel, "linears", ())):
            prefix = f"{name.partition('.experts')[0]}.experts.{expert}"
            for role, weight in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True):
                weights[f"{prefix}.{role}_proj"] = weight.clone()
    return weights, adapter.kernels()[1]


if __name__ == "__main__":
    # All are kept: one that is collected takes the process's distributed state with it.
    engines = []
    for number, folder in enumerate(sys.argv[2:]):
        engines.append(VllmEngine(Launch(read_checkpoint(locate(folder)), EngineFlags(), 64, 64)))
        ((weights, kernels),) = engines[-1].core.collective_rpc(weights_in)
        save_file(weights, Path(sys.argv[1], str(number)), {"kernels": " ".join(kernels)})
