"""A small Llama that is built, smoothed, rotated and quantized in memory, with no quantizer."""

import json

import torch
from safetensors.torch import save_file

from quantcheck._checkpoint.formats.layouts import Layout
from quantcheck._checkpoint.packing import pack_int32
from quantcheck._checkpoint.quantizing import quantized

HIDDEN, INNER, LAYERS, VOCABULARY = 128, 256, 4, 512
INT8, INT4 = Layout("int8", 8), Layout("int32", 4, 32, codes="weight_packed")
FP8 = Layout("fp8", 8)
EMBEDDING = "model.embed_tokens"
_SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN // 2, HIDDEN),
    "self_attn.v_proj": (HIDDEN // 2, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
}
PROJECTIONS = [f"model.layers.{layer}.{path}" for layer in range(LAYERS) for path in _SHAPES]


def llama():
    """Weights by module, in bf16's values. Rows and columns differ in size, as trained ones do."""
    torch.manual_seed(0)

    def matrix(outputs, inputs):
        sizes = (0.2 * torch.randn(outputs, 1)).exp() * (0.2 * torch.randn(inputs)).exp()
        return 0.05 * torch.randn(outputs, inputs) * sizes

    weights = {name: matrix(*_SHAPES[name.split(".", 3)[3]]) for name in PROJECTIONS}
    weights |= {name: matrix(VOCABULARY, HIDDEN) for name in (EMBEDDING, "lm_head")}
    norms = [f"model.layers.{layer}.{norm}" for layer in range(LAYERS) for norm in _READERS]
    weights |= {name: (0.3 * torch.randn(HIDDEN)).exp() for name in (*norms, "model.norm")}
    return {name: weight.bfloat16().float() for name, weight in weights.items()}


def smoothed(weights, spread=0.5):
    """Move a factor for each channel out of every norm, v_proj and up_proj, as AWQ does."""
    weights = dict(weights)
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for norm, readers in _READERS.items():
            factors = (spread * torch.randn(HIDDEN)).exp()
            weights[f"{layer}.{norm}"] = weights[f"{layer}.{norm}"] / factors
            weights |= {f"{layer}.{path}": weights[f"{layer}.{path}"] * factors for path in readers}
        inner, values = ((spread * torch.randn(size)).exp() for size in (INNER, HIDDEN // 2))
        by_head = values.view(2, -1).repeat_interleave(2, dim=0).flatten()
        for path, factors in {
            "mlp.up_proj": 1 / inner[:, None],
            "mlp.down_proj": inner,
            "self_attn.v_proj": 1 / values[:, None],
            "self_attn.o_proj": by_head,
        }.items():
            weights[f"{layer}.{path}"] = weights[f"{layer}.{path}"] * factors
    return weights


def rotated_within_heads(weights):
    """Rotate the residual stream, and each head's values too, as SpinQuant's R1 and R2 do."""
    found, rotation = rotated(weights), torch.linalg.qr(torch.randn(32, 32))[0]
    for name in (name for name in weights if name.endswith(("v_proj", "o_proj"))):
        is_value = name.endswith("v_proj")
        turned = (found[name].T if is_value else found[name]).unflatten(1, (-1, 32)) @ rotation
        found[name] = turned.flatten(1).T if is_value else turned.flatten(1)
    return found


def rotated(weights):
    """Fold each norm into its readers, and rotate the residual stream."""
    rotation, found = torch.linalg.qr(torch.randn(HIDDEN, HIDDEN))[0], dict(weights)
    readers = {"model.norm": ["lm_head"]}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for norm, paths in _READERS.items():
            readers[f"{layer}.{norm}"] = [f"{layer}.{path}" for path in paths]
        for path in ("self_attn.o_proj", "mlp.down_proj"):
            found[f"{layer}.{path}"] = rotation.T @ weights[f"{layer}.{path}"]
    for norm, names in readers.items():
        found[norm] = torch.ones(HIDDEN)
        found |= {name: weights[name] * weights[norm] @ rotation for name in names}
    return found | {EMBEDDING: weights[EMBEDDING] @ rotation}


def in_steps(weight, bits, width):
    """The symmetric step of each weight [outputs, inputs], in groups of `width`."""
    peaks = weight.unflatten(1, (-1, width)).abs().amax(2)
    return (peaks / (2 ** (bits - 1) - 0.5)).bfloat16().float().repeat_interleave(width, dim=1)


def gptq(weight, layout, dead=()):
    """GPTQ's tensors for a weight, calibrated on correlated inputs with a few massive channels."""
    inputs, middle = weight.shape[1], 2 ** (layout.bits - 1)
    samples = torch.randn(300, 24) @ torch.randn(24, inputs) + torch.randn(300, inputs)
    samples[0, torch.randperm(inputs)[:3]] = 300.0
    hessian = (samples.T @ samples).double()
    hessian += 0.01 * hessian.diag().mean() * torch.eye(inputs)
    hessian[list(dead), :] = hessian[:, list(dead)] = 0
    hessian[list(dead), list(dead)] = 1
    upper = torch.linalg.cholesky(hessian.inverse(), upper=True).float()
    width = layout.group or inputs
    steps, weight, codes = in_steps(weight, layout.bits, width), weight.clone(), []
    weight[:, list(dead)] = 0
    for column in range(inputs):
        codes.append((weight[:, column] / steps[:, column]).round().clamp(-middle, middle - 1))
        error = weight[:, column] - codes[-1] * steps[:, column]
        weight -= error[:, None] * upper[column] / upper[column, column]
    codes, scales = torch.stack(codes, 1), {"weight_scale": steps[:, ::width].bfloat16()}
    if layout.packing == "int8":
        return scales | {"weight": codes.char()}
    packed = pack_int32(codes.int() + middle, layout.bits, 1)
    return scales | {"weight_packed": packed, "weight_shape": torch.tensor(weight.shape)}


def nearest(weight, layout):
    return quantized(weight, layout, torch.bfloat16)


def clipped(weight, layout):
    """Round to nearest after cutting each group's range by up to half, as AWQ's search may."""
    groups = weight.unflatten(1, (-1, layout.group or weight.shape[1]))
    limits = groups.abs().amax(2, keepdim=True) * (1 - torch.rand(*groups.shape[:2], 1) ** 2 / 2)
    return nearest(groups.clamp(-limits, limits).flatten(1), layout)


def stored(weights, layout=None, method=nearest):
    """A checkpoint's tensors by name, with its projections in this layout."""
    tensors = {}
    for name, weight in weights.items():
        is_quantized = layout is not None and name.endswith("_proj")
        leaves = method(weight, layout) if is_quantized else {"weight": weight.bfloat16()}
        tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in leaves.items()}
    return tensors


def save(tensors, folder, layout=None):
    """Write a checkpoint, and return its folder."""
    folder.mkdir()
    config = _CONFIG | ({"quantization_config": _declared(layout)} if layout else {})
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _declared(layout):
    numbers = {"num_bits": layout.bits, "type": "float" if layout.packing == "fp8" else "int"}
    by_group = {"strategy": "group", "group_size": layout.group}
    group = {"targets": ["Linear"]}
    group["weights"] = numbers | (by_group if layout.group else {"strategy": "channel"})
    if layout.packing != "int32":
        group["input_activations"] = numbers | {"strategy": "token", "dynamic": True}
    formats = {"int32": "pack-quantized", "int8": "int-quantized", "fp8": "float-quantized"}
    return {
        "quant_method": "compressed-tensors",
        "format": formats[layout.packing],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
