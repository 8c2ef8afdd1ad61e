"""The zoo's checkpoints."""

from functools import partial

from zoo import export_faults, faults, image_faults, store

HADAMARD = "spin:R1,R2:hadamard:64"
# name: (recipe, or None for the reference's own files; flags)
HEALTHY = {
    "bf16, Transformers backend, float16": (
        None,
        ["--dtype", "float16", "--", "--model-impl", "transformers"],
    ),
    "W8A8": ("w8a8", []),
    "SmoothQuant W8A8": ("smoothed", []),
    "W8A16, FP8 KV cache": ("w8a16", ["--kv-cache-dtype", "fp8"]),
    "FP8": ("fp8", []),
    "int4, round to nearest": ("w4a16", []),
    "int4 GPTQ": ("gptq", []),
    "int4, AutoRound's AWQ export": ("awq-export", []),
    "int4, AutoRound's GPTQ export": ("gptq-export", []),
    "int4, rotated": ("rotated", []),
    "NVFP4": ("nvfp4", []),
    "int4, Hadamard in blocks": (HADAMARD, []),
    "int4, Hadamard in blocks, online": ("spin:R1,R2,R4:hadamard:64", []),
    "int4, random Hadamard, online": ("spin:R1,R2,R4:random-hadamard", []),
    "int4, random Hadamard in blocks, online": ("spin:R1,R2,R4:random-hadamard:64", []),
    "int4, QuIP, Hadamard in blocks": ("quip:v:hadamard:64", []),
    "int4, QuIP on both sides, random Hadamard in blocks": ("quip:v,u:random-hadamard:64", []),
    "int4, GPTQModel": ("gptqmodel-int4", []),
    "FP8, ModelOpt": ("modelopt-fp8", []),
    "FP8 with KV scales, ModelOpt": ("modelopt-fp8-kv", []),
    "NVFP4, ModelOpt": ("modelopt-nvfp4", []),
    "FP8, Quark": ("quark-fp8", []),
    "int4, AWQ's scale search": ("awq", []),
    "int4, tuned AutoRound": ("autoround", []),
}

# (kind, what it is, recipe, fault)
BROKEN = [
    ("wrong scale", "scale x1.5", "w4a16", faults.scaled(1.5)),
    ("wrong scale", "scale x1.5", "smoothed", faults.scaled(1.5)),
    ("wrong scale", "scale x1.5", "rotated", faults.scaled(1.5)),
    ("wrong scale", "scale x2", "gptq", faults.scaled(2)),
    ("wrong scale", "scale x0.7", "awq-export", faults.scaled(0.7)),
    ("wrong scale", "scale x10", "w8a16", faults.scaled(10)),
    ("zeroed scale", "scale zeroed", "w4a16", faults.scaled(0)),
    (
        "every layer alike",
        "one projection x1.15 in every layer",
        "w8a16",
        faults.scaled_in_every_layer,
    ),
    ("NaN scale", "one NaN scale", "w4a16", faults.one_nan_scale),
    ("missing tensor", "scale missing", "w8a8", faults.missing_scale),
    ("bad rows", "two rows x3", "w4a16", faults.bad_rows),
    ("bad rows", "two rows x3", "w8a8", faults.bad_rows),
    ("bad group", "one group zeroed", "w4a16", faults.dead_group),
    ("bad group", "one group zeroed", "gptq-export", faults.dead_group),
    ("zero points", "zero points +2", "awq-export", faults.shifted_zero_points),
    (
        "zero points",
        "zero points +1 everywhere",
        "w4a16-asymmetric",
        faults.zero_points_off_by_one_everywhere,
    ),
    ("packing", "AWQ's packing order", "w4a16", faults.other_packing_order),
    ("packing", "signed packer", "gptq-export", faults.signed_packer),
    ("misplaced tensors", "another layer's tensors", "w4a16", faults.another_layers_tensors),
    ("broken smoothing", "norm smoothed alone", "w4a16", faults.uncompensated_norm),
    ("broken smoothing", "one reader left out", "w8a16", faults.projection_left_out_of_smoothing),
    ("final norm", "final norm x8", "w4a16", faults.final_norm_times_8),
    ("embedding", "500 rows zeroed", "w4a16", faults.dead_embedding_rows),
    ("config drift", "another rope_theta", "w4a16", faults.other_rope_theta),
    ("stop token", "end-of-turn id lost", "w8a16", faults.lost_stop_token),
    ("chat template", "template changed", "w8a16", faults.changed_template),
    ("dtype", "float16 overflow", "w4a16", faults.overflows_float16),
    ("KV cache", "cache scales of 0.001", "w8a16", faults.tiny_cache_scales),
    ("ignore list", "quantized module ignored", "w4a16", faults.quantized_module_on_ignore_list),
    ("damaged file", "shard truncated", "w4a16", faults.truncated_shard),
    ("wrong scale", "scale x1.2", "w8a16", faults.scaled(1.2)),
    ("bad group", "one group zeroed", "rotated", faults.dead_group),
    ("fused shards", "one of q, k, v left in 16 bits", "w4a16", faults.one_shard_left_in_16_bits),
    ("stray tensor", "an observer's state saved", "w8a8", faults.stray_tensor),
    ("refused config", "desc_act", "gptq-export", faults.activation_order),
    # No run of the engine shows these.
    ("tokenizer truncation", "calibration's limit saved", "w8a16", faults.saved_truncation),
    ("duplicate tensor", "a stale copy in another shard", "w8a16", faults.stale_second_copy),
    ("chat template", "tool results dropped", "w8a16", faults.template_drops_tool_results),
    ("tokenizer", "an end token appended", "w8a16", faults.tokenizer_appends_its_end),
    ("wrong scale", "scale x1.5", HADAMARD, faults.scaled(1.5)),
    ("wrong scale", "scale x1.5", "spin:R1,R2,R4:random-hadamard:64", faults.scaled(1.5)),
    ("wrong scale", "scale x1.5", "gptqmodel-int4", faults.scaled(1.5)),
    ("packing", "signed packer", "gptqmodel-int4", faults.signed_packer),
    ("wrong scale", "scale x1.5", "modelopt-fp8", faults.scaled(1.5)),
    (
        "input scale",
        "input scale /64",
        "modelopt-fp8",
        export_faults.multiplied("input_scale", 1 / 64),
    ),
    ("KV cache", "cache scales /1000", "modelopt-fp8-kv", export_faults.shrunken_cache_scales),
    (
        "wrong scale",
        "global scale x2",
        "modelopt-nvfp4",
        export_faults.multiplied("weight_scale_2", 2),
    ),
    ("refused config", "INT8 SmoothQuant", "modelopt-int8-smoothquant", export_faults.as_exported),
    ("wrong scale", "scale x1.5", "quark-fp8", faults.scaled(1.5)),
    (
        "ignore list",
        "quantized module excluded",
        "quark-fp8",
        export_faults.quantized_module_excluded,
    ),
]

# Trained models that no threshold was tuned on: their healthy checkpoints, and their broken ones.
UNTUNED = {
    store.GRANITE: (
        {"W8A8": ("w8a8", []), "int4": ("w4a16", []), "FP8": ("fp8", [])},
        [
            (
                "wrong scale",
                "an expert's scale x1.5",
                "w8a8",
                faults.scaled(1.5, faults.any_expert),
            ),
            (
                "bad group",
                "one group of an expert zeroed",
                "w4a16",
                partial(faults.dead_group, place=faults.any_expert),
            ),
            (
                "bad rows",
                "two rows of an expert x3",
                "w8a8",
                partial(faults.bad_rows, place=faults.any_expert),
            ),
        ],
    ),
    store.PYTHIA: (
        {"itself": (None, []), "W8A16": ("w8a16", []), "int4": ("w4a16", [])},
        [
            ("wrong scale", "scale x1.5", "w8a16", faults.scaled(1.5)),
            ("bad group", "one group zeroed", "w4a16", faults.dead_group),
            ("bad rows", "two rows x3", "w8a16", faults.bad_rows),
        ],
    ),
    store.SMOLVLM: (image_faults.HEALTHY, image_faults.BROKEN),
}
