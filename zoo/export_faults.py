"""Faults in tensors that only static FP8 and NVFP4 exports have. See `faults.py` for the form."""

from zoo import faults


def any_unfused(copy, rng):
    """Draw an unfused projection: vLLM keeps one input or global scale for a fused group."""
    return f"{faults.any_layer(copy, rng)}.{rng.choice(['self_attn.o_proj', 'mlp.down_proj'])}"


def multiplied(leaf, factor):
    def fault(copy, rng):
        module = any_unfused(copy, rng)
        copy.tensors[f"{module}.{leaf}"] *= factor
        return [module]

    return fault


def shrunken_cache_scales(copy, rng):
    for name in copy.tensors:
        if name.endswith((".k_scale", ".v_scale")):
            copy.tensors[name] /= 1000
    return []


def quantized_module_excluded(copy, rng):
    copy.quantization["exclude"].append(module := any_unfused(copy, rng))
    return [module]


def as_exported(copy, rng):
    """Change nothing, for an export that vLLM refuses as it is."""
    return []
