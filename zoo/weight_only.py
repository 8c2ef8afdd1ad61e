"""A vLLM plugin whose emulated FP8 kernels leave activations in 16 bits, as Marlin does.

It acts on a config that has `weight_only_kernels`.
"""

from zoo import plugins


def register():
    plugins.after_loading("weight_only_kernels", _drop_input_scales)


def _drop_input_scales(model, _):
    from quantcheck._engines.vllm.cpu import fp8

    fp8.fake_quantize = lambda inputs, *_: inputs
    for module in model.modules():
        if runner := getattr(module, "routed_experts", None):
            runner.quant_method.experts_cls.activation_key = None
