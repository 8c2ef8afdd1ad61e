"""Attention heads whose weights are all one value. An MLP may have idle channels, as padding."""

from collections.abc import Iterator

import numpy as np

from quantcheck._checkpoint.formats.layouts import stored_codes
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.streaming import Bits, Reader
from quantcheck._lint.module_map import ModuleMap
from quantcheck._schema.problems import Problem

_ROLES = ("q_proj", "k_proj", "v_proj", "qkv_proj")
# Each head is judged by the first and the last of its outputs, and by this much of their codes.
_SAMPLE_BYTES, _SAMPLE_ROWS = 1024, 16


def dead_heads(module_map: ModuleMap) -> Iterator[Problem]:
    checkpoint = module_map.checkpoint
    heads = checkpoint.size("num_attention_heads") or 1
    size = checkpoint.size("head_dim") or (checkpoint.size("hidden_size") or 0) // heads
    projections = (
        projection
        for fused in module_map.fused_modules
        for projection in fused.projections
        if fused.kind == "linear" and projection.role in _ROLES
    )
    with Reader(checkpoint) as reader:
        for projection in projections:
            codes, outputs = (
                stored_codes(projection.tensors),
                projection.sizes[0] if projection.sizes else 0,
            )
            if not (codes and codes[1].elements and 0 < size < outputs and outputs % size == 0):
                continue
            is_transposed = codes[0] == "qweight" or projection.choice.layout.packing == "awq"
            read = _by_columns if is_transposed and projection.is_quantized else _by_rows
            parts = read(codes[1], outputs // size, reader)
            dead = [head for head, part in enumerate(parts) if (part == part.flat[0]).all()]
            # A module that is dead as a whole has its own finding.
            if 0 < len(dead) < len(parts):
                message = (
                    f"The weights of {len(dead)} of its {len(parts)} heads are all the same, as "
                    f"zeros are. The first is head {dead[0]}."
                )
                fix = "If those weights are not zero in the reference too, export again."
                yield Problem("bad-weights", message, fix, (projection.name,), "warn")


def _by_rows(tensor: TensorInfo, heads: int, reader: Reader) -> list[Bits]:
    """A sample of each head's codes, from a weight that is stored as [outputs, inputs]."""
    if tensor.shape[0] % heads:
        return []
    share, count = tensor.bytes // heads, min(_SAMPLE_BYTES * 8 // tensor.bits, tensor.shape[1])
    last = share - tensor.bytes // tensor.shape[0]
    return [
        np.concatenate(
            [_read(tensor, head * share + offset, count, reader) for offset in (0, last)]
        )
        for head in range(heads)
    ]


def _by_columns(tensor: TensorInfo, heads: int, reader: Reader) -> list[Bits]:
    """A sample of each head's codes, from GPTQ's or AWQ's [inputs, outputs]."""
    rows, columns = min(_SAMPLE_ROWS, tensor.shape[0]), tensor.shape[1]
    if columns % heads:
        return []
    return np.split(_read(tensor, 0, rows * columns, reader).reshape(rows, columns), heads, 1)


def _read(tensor: TensorInfo, offset: int, count: int, reader: Reader) -> Bits:
    part = tensor._replace(start=tensor.start + offset, shape=(count,))
    return np.concatenate([block.copy() for block in reader.blocks(part)])
