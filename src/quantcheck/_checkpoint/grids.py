"""The grid that a stored matrix was rounded to: its number format and its scales."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from quantcheck._checkpoint.packing import packing_of
from quantcheck._checkpoint.schemes import FP4_MAX
from quantcheck._checkpoint.stored import block_shape, scales_of, under_usual_names

# By dtype: the widest gap between neighbouring values over their size, and the narrowest gap.
_FLOAT_GAPS = {
    torch.float8_e4m3fn: (2.0**-3, 2.0**-9),
    torch.float8_e4m3fnuz: (2.0**-3, 2.0**-10),
    torch.float8_e5m2: (2.0**-2, 2.0**-16),
}
_FP4_GAPS = (0.5, 0.5)
_NARROWEST_GROUP = 8


@dataclass(frozen=True, slots=True)
class Grid:
    """The values that a matrix [outputs, inputs] can hold. By default, a 16-bit float's."""

    kind: Literal["int", "float"] = "float"
    bits: int = 16
    # A float's step grows with its size, by at most this share of it.
    relative_step: float = 2.0**-7
    # The narrowest step, [outputs, groups]. None for a matrix that has no scales.
    steps: Tensor | None = None
    # The inputs in each group. It is a whole row for a matrix that has no scales.
    width: int = 0
    # Each row has scales of its own, which were set by that row's range.
    has_row_scales: bool = False
    # The inputs sorted by group, if GPTQ's activation order has scattered each group's.
    order: Tensor | None = None

    @property
    def steps_to_peak(self) -> float:
        """How many of the narrowest steps lie between zero and the largest value."""
        return 2 ** (self.bits - 1) - 0.5 if self.kind == "int" else FP4_MAX / _FP4_GAPS[1]

    def of_rows(self, rows: slice | Tensor) -> "Grid":
        return self if self.steps is None else replace(self, steps=self.steps[rows])


def grid_of(
    tensors: dict[str, Tensor], shape: tuple[int, int], *, is_transposed: bool = False
) -> Grid | None:
    """The grid of a matrix that `dequantized` has read from these tensors in this shape.

    With `is_transposed`, it is the grid of its transpose. None if its scales don't tile it.
    """
    tensors = under_usual_names(tensors)
    if "qweight" in tensors:
        bits = tensors["qweight"].numel() * 32 // (shape[0] * shape[1])
        grid, scales = Grid("int", bits, 0.0), tensors["scales"].float().T
    elif (stored := scales_of(tensors)) is None:
        return Grid(width=shape[1])
    else:
        codes = tensors["weight_packed"] if "weight_packed" in tensors else tensors["weight"]
        grid, narrowest = _number_format(codes, shape[1])
        scales = stored * narrowest
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    if scales.ndim > 2 or not scales.numel():
        return None
    sizes = block_shape(scales, shape)
    if list(scales.shape) != [-(-size // step) for size, step in zip(shape, sizes, strict=True)]:
        return None
    if is_transposed:
        scales, sizes, shape = scales.T, sizes[::-1], (shape[1], shape[0])
    if sizes[1] < _NARROWEST_GROUP:
        # Scales that run along the inputs are taken at their coarsest.
        return replace(grid, steps=scales.abs().amax().expand(shape[0], 1), width=shape[1])
    groups = tensors.get("g_idx", tensors.get("weight_g_idx"))
    if groups is not None and groups.shape != (shape[1],):
        return None
    is_scattered = groups is not None and bool((groups.diff() < 0).any())
    return replace(
        grid,
        steps=scales.abs()[torch.arange(shape[0]) // sizes[0]],
        width=sizes[1],
        has_row_scales=sizes[0] == 1,
        order=groups.argsort(stable=True) if groups is not None and is_scattered else None,
    )


def _number_format(codes: Tensor, inputs: int) -> tuple[Grid, float]:
    """The grid of these codes without its scales, and its narrowest step at a scale of 1."""
    if codes.dtype == torch.int32:
        return Grid("int", packing_of(codes, inputs)[0], 0.0), 1.0
    if codes.dtype == torch.int8:
        return Grid("int", 8, 0.0), 1.0
    if codes.dtype == torch.uint8:
        return Grid("float", 4, _FP4_GAPS[0]), _FP4_GAPS[1]
    if codes.dtype in _FLOAT_GAPS:
        relative, narrowest = _FLOAT_GAPS[codes.dtype]
        return Grid("float", 8, relative), narrowest
    return Grid(), 0.0
