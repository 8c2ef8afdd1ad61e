"""Kinds of fault. Each changes a Copy at a place drawn from `rng`, and returns that place.

A place is a list of module names, any of which is a right answer. It is empty for a fault that has
no module.
"""

import torch

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
PROJECTIONS = [*ATTENTION, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
PROJECTIONS_AFTER_NORM = {
    "input_layernorm": ATTENTION[:3],
    "post_attention_layernorm": PROJECTIONS[4:6],
}


def any_layer(copy, rng):
    return f"model.layers.{rng.randrange(copy.config['num_hidden_layers'])}"


def any_projection(copy, rng):
    if copy.config["model_type"] != "llama":
        return any_quantized(copy, rng)
    return f"{any_layer(copy, rng)}.{rng.choice(PROJECTIONS)}"


def any_quantized(copy, rng, *, expert=False):
    scales = (name for name in copy.tensors if name.endswith(".weight_scale"))
    candidates = sorted(name for name in scales if (".experts." in name) == expert)
    return rng.choice(candidates).removesuffix(".weight_scale")


def any_expert(copy, rng):
    return any_quantized(copy, rng, expert=True)


def every_layer(copy):
    return [f"model.layers.{index}" for index in range(copy.config["num_hidden_layers"])]


def scaled(factor, place=any_projection):
    """A fault that multiplies by `factor` the scale of the module that `place` draws."""

    def fault(copy, rng):
        copy.multiply(module := place(copy, rng), factor)
        return [module]

    return fault


def scaled_in_every_layer(copy, rng):
    path = rng.choice(PROJECTIONS)
    for layer in every_layer(copy):
        copy.multiply(f"{layer}.{path}", 1.15)
    return [f"model.layers.0.{path}"]


def three_ruined_scales(copy, variant):
    """Plant a zeroed, a NaN and a tenfold scale, in an early, a middle and the last layer.

    Variants 0, 1 and 2 put each at each depth. Returns {module: factor}, in forward order.
    """
    layers, factors = every_layer(copy), [0, torch.nan, 10]
    ruined = {}
    for depth, layer in enumerate([layers[1], layers[len(layers) // 2], layers[-1]]):
        module = f"{layer}.{PROJECTIONS[(3 * variant + depth) % len(PROJECTIONS)]}"
        ruined[module] = factors[(depth + variant) % 3]
        copy.multiply(module, ruined[module])
    return ruined


def one_nan_scale(copy, rng):
    scales = copy.scales(module := any_projection(copy, rng))
    scales[rng.randrange(len(scales)), rng.randrange(scales.shape[1])] = torch.nan
    return [module]


def missing_scale(copy, rng):
    del copy.tensors[copy.scale_name(module := any_projection(copy, rng))]
    return [module]


def bad_rows(copy, rng, place=any_projection):
    scales = copy.scales(module := place(copy, rng))
    scales[rng.sample(range(len(scales)), 2)] *= 3
    return [module]


def dead_group(copy, rng, place=any_projection):
    scales = copy.scales(module := place(copy, rng))
    scales[:, rng.randrange(scales.shape[1])] = 0
    return [module]


def map_codes(packed, change):
    """Apply `change` to the 4-bit codes [..., 8] in each int32."""
    shifts = torch.arange(0, 32, 4)
    codes = change((packed.long()[..., None] >> shifts) & 15) & 15
    packed.copy_((codes << shifts).sum(-1).to(torch.int32))


def _zero_points(copy, module):
    return copy.tensors.get(f"{module}.qzeros", copy.tensors.get(f"{module}.weight_zero_point"))


def _codes(copy, module):
    return copy.tensors.get(f"{module}.qweight", copy.tensors.get(f"{module}.weight_packed"))


def shifted_zero_points(copy, rng):
    module = any_projection(copy, rng)
    map_codes(_zero_points(copy, module), lambda codes: (codes + 2).clamp(max=15))
    return [module]


def zero_points_off_by_one_everywhere(copy, rng):
    """Add 1 to every zero point, as when GPTQ v2 zeros are read as v1."""
    for layer in every_layer(copy):
        for path in PROJECTIONS:
            map_codes(
                _zero_points(copy, f"{layer}.{path}"), lambda codes: (codes + 1).clamp(max=15)
            )
    return [f"model.layers.0.{path}" for path in PROJECTIONS]


def other_packing_order(copy, rng):
    module = any_projection(copy, rng)
    map_codes(_codes(copy, module), lambda codes: codes[..., [0, 2, 4, 6, 1, 3, 5, 7]])
    return [module]


def signed_packer(copy, rng):
    """Store a projection's 4-bit codes as two's complement, and not with an offset of 8."""
    module = any_projection(copy, rng)
    map_codes(_codes(copy, module), lambda codes: codes ^ 8)
    return [module]


def another_layers_tensors(copy, rng):
    target, source = rng.sample(every_layer(copy), 2)
    path = rng.choice(PROJECTIONS)
    for name in [name for name in copy.tensors if name.startswith(f"{source}.{path}.")]:
        copy.tensors[name.replace(source, target)] = copy.tensors[name].clone()
    return [f"{target}.{path}"]


def uncompensated_norm(copy, rng):
    """Smooth a norm's channels, and not the projections after it."""
    norm = f"{any_layer(copy, rng)}.{rng.choice(list(PROJECTIONS_AFTER_NORM))}"
    factors = [2 ** rng.uniform(-0.6, 0.6) for _ in range(copy.config["hidden_size"])]
    copy.multiply(norm, torch.tensor(factors))
    return [norm]


def projection_left_out_of_smoothing(copy, rng):
    """Smooth a norm into all but one of q, k and v."""
    layer, smoothed = any_layer(copy, rng), list(PROJECTIONS_AFTER_NORM["input_layernorm"])
    forgotten = smoothed.pop(rng.randrange(len(smoothed)))
    copy.multiply(f"{layer}.input_layernorm", 0.5)
    for projection in smoothed:
        copy.multiply(f"{layer}.{projection}", 2)
    return [f"{layer}.{forgotten}"]


def final_norm_times_8(copy, rng):
    copy.multiply("model.norm", 8)
    return ["model.norm"]


def dead_embedding_rows(copy, rng):
    table = copy.tensors["model.embed_tokens.weight"]
    start = rng.randrange(len(table) - 500)
    table[start : start + 500] = 0
    return ["model.embed_tokens"]


def other_rope_theta(copy, rng):
    copy.config.get("rope_parameters", copy.config)["rope_theta"] = rng.choice([1e4, 5e4, 5e5])
    return []


def lost_stop_token(copy, rng):
    copy.config["eos_token_id"] = copy.files["generation_config.json"]["eos_token_id"] = 0
    copy.files["tokenizer_config.json"]["eos_token"] = "<|endoftext|>"
    return []


def changed_template(copy, rng):
    copy.texts = {name: text.replace("<|im_end|>", "") for name, text in copy.texts.items()}
    return []


def residual_stream_times_4(copy):
    """Make the residual stream four times as large, and keep the function. lm_head is tied."""
    copy.multiply("model.embed_tokens", 4)
    copy.multiply("model.norm", 0.25)
    for layer in every_layer(copy):
        copy.multiply(f"{layer}.self_attn.o_proj", 4)
        copy.multiply(f"{layer}.mlp.down_proj", 4)


def overflows_float16(copy, rng):
    residual_stream_times_4(copy)
    copy.set_dtype("float16")
    # Where the small model makes its massive activation.
    return ["model.layers.11.mlp.down_proj"]


def tiny_cache_scales(copy, rng):
    """Give every layer FP8 KV-cache scales of 0.001, at which keys and values saturate."""
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    copy.quantization["kv_cache_scheme"] = scheme | {"symmetric": True}
    for layer in every_layer(copy):
        for name in ("k_scale", "v_scale"):
            copy.tensors[f"{layer}.self_attn.{name}"] = torch.tensor([0.001], dtype=torch.bfloat16)
    return []


def quantized_module_on_ignore_list(copy, rng):
    copy.quantization["ignore"].append(module := any_projection(copy, rng))
    return [module]


def truncated_shard(copy, rng):
    copy.bytes_to_cut = rng.randrange(1, 10**6)
    return []


def in_16_bits(copy, module):
    """Put a projection back unquantized, with weights of a usual size."""
    scales = copy.scales(module)
    inputs = {"o_proj": "hidden_size", "down_proj": "intermediate_size"}
    in_features = copy.config[inputs.get(module.rpartition(".")[2], "hidden_size")]
    weight = torch.randn(len(scales), in_features, generator=torch.Generator().manual_seed(0))
    copy.replace(module, {"weight": (0.08 * weight).bfloat16()})


def one_shard_left_in_16_bits(copy, rng):
    in_16_bits(copy, module := f"{any_layer(copy, rng)}.{rng.choice(ATTENTION[:3])}")
    copy.quantization["ignore"].append(module)
    return [module]


def stray_tensor(copy, rng):
    module = any_projection(copy, rng)
    copy.tensors[f"{module}.observer_max"] = torch.ones(1)
    return [module]


def activation_order(copy, rng):
    copy.quantization["desc_act"] = True
    return []


def saved_truncation(copy, rng):
    limit = {"direction": "Right", "max_length": rng.choice([512, 2048])}
    copy.file("tokenizer.json")["truncation"] = limit | {"strategy": "LongestFirst", "stride": 0}
    return []


def stale_second_copy(copy, rng):
    """Leave an earlier export's scale in a second shard, too close for any run to show it."""
    name = copy.scale_name(module := any_projection(copy, rng))
    copy.second_shard[name] = copy.tensors[name] * 1.01
    return [module]


def template_drops_tool_results(copy, rng):
    """Make the chat template skip tool results, which no built-in prompt has."""
    loop = "{% for message in messages %}"
    skipping = "{% for message in messages if message['role'] != 'tool' %}"
    copy.texts = {name: text.replace(loop, skipping) for name, text in copy.texts.items()}
    return []


def tokenizer_appends_its_end(copy, _):
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, "<|im_end|>"
    parts = [text, {"SpecialToken": {"id": end, "type_id": 0}}]
    copy.file("tokenizer.json")["post_processor"] = {
        "type": "TemplateProcessing",
        "single": parts,
        "pair": parts,
        "special_tokens": {end: {"id": end, "ids": [2], "tokens": [end]}},
    }
    return []
