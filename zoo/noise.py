"""A vLLM plugin that makes kernels inexact from run to run, as a GPU's atomic additions are.

A config's `kernel_noise` is the relative size. It is added to the outputs of every projection and
of the routed experts, and is drawn afresh at each call.
"""

import torch

from zoo import plugins


def register():
    plugins.after_loading("kernel_noise", _add_noise)


def _add_noise(model, size):
    from vllm.model_executor.layers.linear import LinearBase

    # The engine seeds torch's own generator, which would give two runs the same noise.
    generator = torch.Generator()
    generator.seed()

    def add(module, _, output):
        sums = output[0] if isinstance(output, tuple) else output
        # A sum is rounded at the size of its partial sums, even where it comes out small.
        # A wild one must not reach the other projections of a fused layer.
        sizes = sums.abs().nan_to_num(0, 0)
        parts = sizes.split(getattr(module, "output_partition_sizes", sizes.shape[-1]), -1)
        partial = torch.cat([part + part.mean(-1, keepdim=True) for part in parts], -1).float() / 2
        sums.copy_(sums + size * partial * torch.randn(sums.shape, generator=generator))

    for module in model.modules():
        if isinstance(module, LinearBase) or hasattr(module, "routed_experts"):
            module.register_forward_hook(add)
