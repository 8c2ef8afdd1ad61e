"""What a recording keeps of the reference's weights, and how that is written.

A matrix is kept as the norm of each row and column, and a few sums of each with fixed random
signs. Sums are linear, so they can be carried into any basis that QUANT turns out to have. Smaller
tensors are kept whole. The signs and the keys are part of the recording's format.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.grids import Grid
from quantcheck._checkpoint.mapped import DTYPES
from quantcheck._checkpoint.weightless import DEAD
from quantcheck._checks.weights.chunks import row_chunks, sample_rows
from quantcheck._checks.weights.matrices import StoredMatrix, Weights
from quantcheck._checks.weights.steps import FP4_STEP, FP8_STEP, NEAREST_RMS
from quantcheck._metrics.alignment import embedding_sample_size
from quantcheck._schema import sites

# By a matrix's key: [rows, 1 + sums] and [columns, 1 + sums], with the norm first.
ROWS, COLUMNS = "rows/", "columns/"
# By a quantized matrix's key: the relative error that its own rounding had.
ROUNDING = "rounding/"
# By any other tensor's key.
WHOLE = "whole/"
# The rows of the embedding that `embedding_sample` chooses, from which a rotation is solved.
EMBEDDING_SAMPLE = "sample/embedding"
# A model has thousands of experts, so theirs are the smaller sketches.
SUMS, _EXPERT_SUMS = 8, 3


@lru_cache(maxsize=32)
def signs(length: int, count: int, *, is_centred: bool = False) -> Tensor:
    """The weights [count, length] of a sketch's sums. A hash is the same in every release.

    Those along an embedding's rows are centred, so that centring the rows leaves the sums alone.
    """
    digest = hashlib.shake_128(b"quantcheck weights").digest(-(-length * count // 8))
    bits = np.unpackbits(np.frombuffer(digest, np.uint8))[: length * count]
    found = (1 - 2 * torch.from_numpy(bits).float()).view(length, count).T.contiguous()
    return found - found.mean(1, keepdim=True) if is_centred else found


def embedding_sample(tokens: int, hidden_size: int) -> slice:
    return slice(0, tokens, max(1, tokens // embedding_sample_size(hidden_size)))


def write_sketches(
    checkpoint: Checkpoint, path: Path, on_progress: Callable[[float], None]
) -> None:
    weights, found = Weights(checkpoint), dict[str, Tensor]()
    blocks: dict[str, dict[str, StoredMatrix]] = {}
    for key, matrix in weights.matrices.items():
        blocks.setdefault(sites.parent_of(matrix.site), {})[key] = matrix
    for done, block in enumerate(blocks.values()):
        on_progress(done / len(blocks))
        shaped = {key: (one, shape) for key, one in block.items() if (shape := weights.shape(one))}
        for key, read in zip(shaped, weights.read(list(shaped.values())), strict=True):
            if read:
                found |= _sketched(key, block[key], *read)
    for key, name in weights.others.items():
        if checkpoint.tensors[name].dtype in DTYPES:
            found[WHOLE + key] = weights.tensor(name).clone()
    save_file(found, path)


def sketch(weight: Tensor, sums: int, *, is_embedding: bool = False) -> tuple[Tensor, Tensor]:
    """The sketches of a matrix's rows and of its columns."""
    outputs, inputs = weight.shape
    across, down = signs(inputs, sums, is_centred=is_embedding), signs(outputs, sums)
    rows, columns = torch.zeros(outputs, 1 + sums), torch.zeros(inputs, 1 + sums)
    for chunk in row_chunks(outputs, inputs):
        values = weight[chunk].float()
        rows[chunk] = torch.cat([values.norm(dim=1, keepdim=True), values @ across.T], 1)
        columns += torch.cat([values.square().sum(0)[None], down[:, chunk] @ values]).T
    columns[:, 0].sqrt_()
    return rows.bfloat16(), columns.bfloat16()


def _sketched(key: str, matrix: StoredMatrix, weight: Tensor, grid: Grid) -> dict[str, Tensor]:
    """All that a recording keeps of one matrix, by name."""
    (outputs, inputs), is_embedding = weight.shape, key == sites.EMBEDDING
    sums = _EXPERT_SUMS if ".experts." in matrix.site else SUMS
    rows, columns = sketch(weight, sums, is_embedding=is_embedding)
    found = {ROWS + key: rows, COLUMNS + key: columns}
    if grid.steps is not None:
        found[ROUNDING + key] = _rounding(grid, rows[:, 0].float() / inputs**0.5)
    if is_embedding:
        dtype = weight.dtype if grid.bits >= 16 else torch.bfloat16
        sample = weight[embedding_sample(outputs, inputs)]
        found[EMBEDDING_SAMPLE] = sample.to(dtype, copy=True).contiguous()
    if matrix.index is None and not rows[:, 0].any():
        found[DEAD + canonical(f"{matrix.module}.weight")] = torch.zeros(0)
    return found


def _rounding(grid: Grid, row_sizes: Tensor) -> Tensor:
    """The typical row's relative error on a grid."""
    assert grid.steps is not None
    if grid.kind == "float" and grid.bits >= 8:
        return torch.tensor(FP8_STEP * grid.relative_step * NEAREST_RMS)
    rows = sample_rows(len(row_sizes))
    steps = grid.steps[rows].square().mean(1).sqrt() * (FP4_STEP if grid.kind == "float" else 1)
    return (steps * NEAREST_RMS / row_sizes[rows]).nanmedian()
