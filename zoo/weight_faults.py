"""Small faults in the weights, in any of the zoo's formats.

An edit changes one module of a checkpoint in memory, and returns the Place that it changed.
A fault chooses its own modules, and returns their names, as those of `faults.py` do.
"""

from typing import NamedTuple

import torch
from safetensors.torch import load_file

from zoo import faults

GROUP = 32
_NIBBLE = 15


class Place(NamedTuple):
    module: str
    row: int | None = None
    column: int | None = None


def quantized_modules(copy):
    """The quantized projections that are stored as one matrix each."""
    return sorted(
        name.rpartition(".")[0]
        for name, tensor in copy.tensors.items()
        if name.endswith((".weight_scale", ".scales")) and tensor.ndim <= 2
    )


def embedding_of(copy):
    names = (name.removesuffix(".weight") for name in copy.tensors)
    return next(name for name in names if name.endswith((".embed_tokens", ".embed_in")))


def shape_of(copy, module):
    """(outputs, inputs) of a quantized projection, at 4 or 8 bits."""
    tensors = copy.tensors
    if f"{module}.weight_shape" in tensors:
        return tuple(tensors[f"{module}.weight_shape"].tolist())
    if (packed := tensors.get(f"{module}.weight_packed")) is not None:
        return len(packed), 2 * packed.shape[1]
    if (packed := tensors.get(f"{module}.qweight")) is not None:
        outputs = len(copy.scales(module))
        return outputs, packed.numel() * 8 // outputs
    return tuple(tensors[f"{module}.weight"].shape)


def _multiply(view, factor):
    product = view.float() * factor
    view.copy_(product.clamp(max=torch.finfo(view.dtype).max).to(view.dtype))


def module_gain(copy, module, rng, factor):
    if (divisor := copy.tensors.get(f"{module}.weight_global_scale")) is not None:
        divisor /= factor
    else:
        copy.multiply(module, factor)
    return Place(module)


def row_gain(copy, module, rng, factor):
    scales = copy.scales(module)
    row = rng.randrange(len(scales))
    _multiply(scales[row], factor)
    return Place(module, row)


def one_scale(copy, module, rng, factor):
    scales = copy.scales(module)
    row, group = rng.randrange(len(scales)), rng.randrange(scales.shape[1])
    _multiply(scales[row, group : group + 1], factor)
    return Place(module, row)


def group_zeroed(copy, module, rng):
    """One group of one row. Where a scale covers a whole row, 32 of its weights."""
    scales = copy.scales(module)
    if scales.shape[1] > 1:
        return one_scale(copy, module, rng, 0)
    outputs, inputs = shape_of(copy, module)
    row, start = rng.randrange(outputs), GROUP * rng.randrange(inputs // GROUP)
    for column in range(start, start + GROUP):
        _zero_column(copy, module, column, slice(row, row + 1))
    return Place(module, row)


def column_zeroed(copy, module, rng):
    column = rng.randrange(shape_of(copy, module)[1])
    _zero_column(copy, module, column)
    return Place(module, column=column)


def _set_nibble(words, position, codes):
    shift = 4 * position
    words.copy_((words.long() & ~(_NIBBLE << shift) | codes << shift).to(words.dtype))


def _nibbles(words):
    """The 4-bit codes [8n] in int32 words [n]."""
    return (words.long()[:, None] >> torch.arange(0, 32, 4) & _NIBBLE).flatten()


def _zero_column(copy, module, column, rows=slice(None)):
    """Store the code that stands for zero. Only compressed-tensors' formats take `rows`."""
    leaves = {
        name.rpartition(".")[2]: tensor
        for name, tensor in copy.tensors.items()
        if name.rpartition(".")[0] == module
    }
    outputs, inputs = shape_of(copy, module)
    group = column * copy.scales(module).shape[1] // inputs
    if "weight" in leaves:
        leaves["weight"].view(torch.uint8)[rows, column] = 0
    elif "qweight" in leaves and len(leaves["qweight"]) == inputs:
        # AWQ packs codes and zero points alike, along the outputs.
        leaves["qweight"][column] = leaves["qzeros"][group]
    elif "qweight" in leaves:
        # GPTQ stores each zero point less one.
        group = leaves["g_idx"][column] if "g_idx" in leaves else group
        zeros = _nibbles(leaves["qzeros"][group]) + 1 & _NIBBLE
        _set_nibble(leaves["qweight"][column // 8], column % 8, zeros)
    elif leaves["weight_packed"].dtype == torch.uint8:
        _set_nibble(leaves["weight_packed"][rows, column // 2], column % 2, 0)
    else:
        zeros = torch.full((outputs,), 8)
        if "weight_zero_point" in leaves:
            zeros = _nibbles(leaves["weight_zero_point"][:, group])[:outputs]
        _set_nibble(leaves["weight_packed"][rows, column // 8], column % 8, zeros[rows])


def embedding_row_gain(copy, module, rng, factor):
    table = copy.tensors[f"{module}.weight"]
    row = rng.randrange(len(table))
    table[row] *= factor
    return Place(module, row)


def embedding_row_reset(copy, module, rng):
    """To the mean of the table, as `resize_token_embeddings` fills a new row."""
    table = copy.tensors[f"{module}.weight"]
    row = rng.randrange(len(table))
    table[row] = table.float().mean(0)
    return Place(module, row)


def embedding_rows_reset(copy, rng):
    """Two rows, in a checkpoint whose lm_head was untied first and so is intact."""
    module = embedding_of(copy)
    copy.tensors.setdefault("lm_head.weight", copy.tensors[f"{module}.weight"].clone())
    copy.config["tie_word_embeddings"] = False
    for _ in range(2):
        embedding_row_reset(copy, module, rng)
    return [module]


def columns_zeroed(copy, rng):
    module = faults.any_projection(copy, rng)
    first = rng.randrange(shape_of(copy, module)[1] - 4)
    for column in range(first, first + 4):
        _zero_column(copy, module, column)
    return [module]


def one_group_doubled(copy, rng):
    """The same group of every row, in every other layer."""
    modules = [f"{layer}.mlp.up_proj" for layer in faults.every_layer(copy)[::2]]
    group = rng.randrange(copy.scales(modules[0]).shape[1])
    for module in modules:
        copy.scales(module)[:, group] *= 2
    return modules


def scales_garbled(copy, rng):
    """One row's scales are drawn from nine orders of magnitude."""
    scales = copy.scales(module := faults.any_projection(copy, rng))
    garbled = [10 ** rng.uniform(-5, 4) for _ in range(scales.shape[1])]
    scales[rng.randrange(len(scales))] = torch.tensor(garbled)
    return [module]


def _requantized(copy, reference, modules, change):
    """Make these modules of a W8A8 checkpoint anew, from the reference's changed weights."""
    originals = load_file(reference / "model.safetensors")
    for module in modules:
        weight = change(originals[f"{module}.weight"].float())
        scale = (weight.abs().amax(1, keepdim=True) / 127).to(copy.scales(module).dtype)
        codes = (weight / scale).nan_to_num().round().clamp(-128, 127).to(torch.int8)
        copy.replace(module, {"weight": codes, "weight_scale": scale})
    return modules


def made_from_5_bits(copy, rng, reference):
    def through_5_bits(weight):
        groups = weight.reshape(-1, GROUP)
        step = groups.abs().amax(1, keepdim=True) / 15
        return ((groups / step).nan_to_num().round() * step).view_as(weight)

    return _requantized(copy, reference, quantized_modules(copy), through_5_bits)


def made_from_another_finetune(copy, rng, reference, size=0.03):
    """A merged LoRA of rank 8 moves each q_proj, v_proj and down_proj by `size` of its norm."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def with_lora(weight):
        left, right = (torch.randn(length, 8, generator=generator) for length in weight.shape)
        update = left @ right.T
        return weight + update * (size * weight.norm() / update.norm())

    adapted = ("q_proj", "v_proj", "down_proj")
    modules = [module for module in quantized_modules(copy) if module.endswith(adapted)]
    return _requantized(copy, reference, modules, with_lora)
