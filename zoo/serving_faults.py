"""A vLLM plugin whose worker goes wrong under each condition that the file PLANTED_FAULT names."""

import os
import sys
from pathlib import Path

import torch

from zoo import plugins

# Layer 2's last projection, in Llama and in Granite 4.
_MODULES = ("layers.2.mlp.down_proj", "layers.2.shared_mlp.output_linear")
LONG, HEAVY = 600, 16


def register():
    from vllm.v1.worker.gpu_worker import Worker

    execute, hit, planted = Worker.execute_model, set(), Path(os.environ["PLANTED_FAULT"])

    def execute_model(worker, scheduled, *rest, **named):
        new, old = scheduled.scheduled_new_reqs, scheduled.scheduled_cached_reqs
        hit.update(request.req_id for request in new if request.num_computed_tokens)
        counts = scheduled.num_scheduled_tokens
        holds = {
            "prefix-cache": hit & counts.keys(),
            "load": len(counts) > 1,
            "heavy-load": len(counts) > HEAVY,
            "decode": set(counts.values()) == {1},
            "long-prompt": max([*counts.values(), *old.num_computed_tokens, 0]) > LONG,
        }
        if not any(map(holds.get, planted.read_text().split())):
            return execute(worker, scheduled, *rest, **named)
        with torch.nn.modules.module.register_module_forward_hook(_corrupt):
            return execute(worker, scheduled, *rest, **named)

    if execute.__module__ != __name__:
        Worker.execute_model = execute_model


def _corrupt(module, args, output):
    if getattr(module, "prefix", "").endswith(_MODULES):
        output[0].mul_(-8)


def install(folder):
    """Return a file to name conditions in, and the environment of a server that reads it."""
    (switch := folder / "fault").write_text("")
    planted = plugins.environment(sys.modules[__name__], folder)
    return switch, planted | {"PLANTED_FAULT": str(switch)}
