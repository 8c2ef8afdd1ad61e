"""Checkpoints of any size with real names, shapes and dtypes, whose values take no disk.

Each format's tensors are written out here as its exporter writes them, apart from lint's own
tables, so that the two check each other. A format maps a projection's `n` outputs and `k` inputs
to {leaf name: (dtype, shape)}.
"""

import json
import math
import re

from tokenizers import Tokenizer, models

BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8, "I8": 1, "U8": 1, "F8_E4M3": 1}
PROJECTION = re.compile(r"\.layers\.\d+\..*(_proj\w*|\.w[123])\.weight$")
TOWER = re.compile(r"visual|vision|audio|talker|code2wav")


def ceil_div(length, size):
    return -(-length // size)


def awq(group):
    return lambda n, k: {
        "qweight": ("I32", [k, n // 8]),
        "qzeros": ("I32", [k // group, n // 8]),
        "scales": ("F16", [k // group, n]),
    }


def gptq(group, bits=4):
    return lambda n, k: {
        "qweight": ("I32", [k * bits // 32, n]),
        "qzeros": ("I32", [ceil_div(k, group), n * bits // 32]),
        "scales": ("F16", [ceil_div(k, group), n]),
        "g_idx": ("I32", [k]),
    }


def packed(group):
    return lambda n, k: {
        "weight_packed": ("I32", [n, k // 8]),
        "weight_scale": ("BF16", [n, ceil_div(k, group)]),
        "weight_shape": ("I64", [2]),
    }


def fp8_rows(n, k):
    return {"weight": ("F8_E4M3", [n, k]), "weight_scale": ("BF16", [n, 1])}


def fp8_static(n, k):
    return {"weight": ("F8_E4M3", [n, k]), "weight_scale": ("F32", []), "input_scale": ("F32", [])}


def fp8_blocks(n, k, scale="weight_scale_inv"):
    return {"weight": ("F8_E4M3", [n, k]), scale: ("F32", [ceil_div(n, 128), ceil_div(k, 128)])}


def nvfp4(n, k):
    singles = dict.fromkeys(("weight_global_scale", "input_global_scale"), ("F32", [1]))
    return {
        "weight_packed": ("U8", [n, k // 2]),
        "weight_scale": ("F8_E4M3", [n, k // 16]),
    } | singles


def mxfp4(n, k):
    return {"weight_packed": ("U8", [n, k // 2]), "weight_scale": ("U8", [n, k // 32])}


def modelopt_nvfp4(n, k):
    singles = dict.fromkeys(("weight_scale_2", "input_scale"), ("F32", []))
    return {"weight": ("U8", [n, k // 2]), "weight_scale": ("F8_E4M3", [n, k // 16])} | singles


def quark_mxfp4(n, k):
    return {"weight": ("U8", [n, k // 2]), "weight_scale": ("U8", [n, k // 32])}


def quark_uint4(n, k):
    names = {"qweight": "weight", "qzeros": "weight_zero_point", "scales": "weight_scale"}
    return {names[leaf]: spec for leaf, spec in awq(32)(n, k).items()}


def torchao_int8(n, k):
    scales = {"_weight_scale": ("F32", [n, 1]), "_weight_zero_point": ("I8", [n, 1])}
    return {"_weight_qdata": ("I8", [n, k])} | scales


def shapes_of(config):
    """Each tensor's shape by name, as transformers would save the architecture."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    settings = json.loads(json.dumps(config))
    settings.pop("quantization_config", None)
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(settings)
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])._from_config(parsed)
    state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    # Hundreds of experts take long to split, so one is split and then repeated.
    stacked = {
        name: len(tensor)
        for name, tensor in state.items()
        if ".experts." in name and tensor.ndim == 3
    }
    count = max(stacked.values(), default=0)
    saved = revert_weight_conversion(model, state | {name: state[name][:1] for name in stacked})
    shapes = {}
    for name, tensor in saved.items():
        if count and ".experts.0." in name:
            names = (name.replace(".experts.0.", f".experts.{n}.") for n in range(count))
            shapes |= dict.fromkeys(names, tuple(tensor.shape))
        elif ".experts." in name and tensor.ndim == 3:
            shapes[name] = [count, *tensor.shape[1:]]
        else:
            shapes[name] = list(tensor.shape)
    return shapes


def quantized(shapes, scheme_of, dtype="BF16"):
    """Each tensor's (dtype, shape) by name. `scheme_of(module)` is a format above, or None."""
    tensors = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        is_projection = PROJECTION.search(name) and not TOWER.search(name) and len(shape) == 2
        if scheme := is_projection and scheme_of(module):
            tensors |= {f"{module}.{leaf}": spec for leaf, spec in scheme(*shape).items()}
        else:
            tensors[name] = (dtype, shape)
    return tensors


def write_shard(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write(folder, config, tensors, shards=1):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    if "vision_config" in config:
        from zoo import processors, tiny

        processors.processor(config["model_type"], tiny.byte_tokenizer())[0].save_pretrained(folder)
    if shards == 1:
        write_shard(folder / "model.safetensors", tensors)
        return folder
    names, weight_map = list(tensors), {}
    for number in range(shards):
        file = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        part = names[number * len(names) // shards : (number + 1) * len(names) // shards]
        write_shard(folder / file, {name: tensors[name] for name in part})
        weight_map |= dict.fromkeys(part, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
