"""`weight_shape` and `g_idx`, which vLLM ignores and other loaders unpack by."""

from collections.abc import Iterator

import numpy as np

from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.streaming import Bits, Reader
from quantcheck._lint.module_map import ModuleMap
from quantcheck._schema.problems import Problem

_INTEGERS = ("I32", "I64")


def bookkeeping_problems(module_map: ModuleMap) -> Iterator[Problem]:
    projections = (
        projection
        for fused in module_map.fused_modules
        for projection in fused.projections
        if not fused.is_stacked and projection.is_quantized and projection.sizes
    )
    with Reader(module_map.checkpoint) as reader:
        for projection in projections:
            shape, groups = (
                _read(projection.tensors.get(leaf), reader) for leaf in ("weight_shape", "g_idx")
            )
            if len(shape) == 2 and tuple(shape) != projection.sizes:
                sizes = list(projection.sizes or ())
                why = f"Its weight_shape says {shape.tolist()}, and it is {sizes}."
            elif not module_map.format.reorders_inputs and (groups[1:] < groups[:-1]).any():
                why = "Its g_idx puts the inputs in another order, and the config declares none."
            else:
                continue
            message = f"{why} vLLM passes over that tensor, and other loaders go by it."
            yield Problem("wrong-tensor", message, "Export again.", (projection.name,), "warn")


def _read(tensor: TensorInfo | None, reader: Reader) -> Bits:
    if tensor is None or tensor.dtype not in _INTEGERS or not tensor.elements:
        return np.zeros(0, np.uint8)
    return np.concatenate([block.copy() for block in reader.blocks(tensor)])
