"""QUANT's tensors beside the reference's of the same name."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.hashes import Hashes
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.streaming import Reader, as_floats

BLOCK_ELEMENTS = 2**16
# Enough to see that most weights are alive.
_SAMPLE_ELEMENTS = 2**11

Floats = NDArray[np.float32]


class Pairing:
    """Compares QUANT's tensors with the reference's. Those with equal hashes are not read."""

    def __init__(self, reference: Checkpoint, ours: Reader, theirs: Reader, hashes: Hashes) -> None:
        self._tensors = {canonical(name): tensor for name, tensor in reference.tensors.items()}
        self._ours, self._theirs, self._hashes = ours, theirs, hashes

    def change(self, name: str, tensor: TensorInfo) -> float | None:
        """A tensor's relative error over the rows that both have, or None if not comparable."""
        other = self._tensors.get(canonical(name))
        if (
            other is None
            or {tensor.dtype, other.dtype} - WIDE_FLOATS
            or tensor.shape[1:] != other.shape[1:]
        ):
            return None
        if self._has_same_hash(canonical(name), tensor, other):
            return 0.0
        difference = size = 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            for after, before in self._blocks(canonical(name), tensor, other):
                error = after - before
                difference += float(error @ error)
                size += float(before @ before)
            difference = np.maximum(difference - self._offset_rounding(tensor), 0.0)
        return (
            math.sqrt(difference / max(size, 1e-30)) if math.isfinite(difference + size) else None
        )

    def has_same_shape(self, name: str, tensor: TensorInfo) -> bool:
        other = self._tensors.get(canonical(name))
        return other is not None and other.shape == tensor.shape

    def is_unchanged(self, name: str, tensor: TensorInfo) -> bool:
        """Whether a tensor equals the reference's, or that rounded to another 16-bit float."""
        if not self.has_same_shape(name, tensor):
            return False
        other = self._tensors[canonical(name)]
        if other.dtype == tensor.dtype:
            pair = (canonical(name), tensor, other)
            if not tensor.elements or self._has_same_hash(*pair) or self._has_same_bits(*pair):
                return True
            return self._offset_rounding(tensor) > 0 and self.change(name, tensor) == 0
        change = self.change(name, tensor)
        return change is not None and change <= thresholds.DTYPE_ROUNDING

    def _offset_rounding(self, tensor: TensorInfo) -> float:
        """The largest squared error that rounding a tensor as 1 + w would explain, or 0.

        llm-compressor does that to norms that add 1 to their weight. It shows: 1 + w is exact.
        """
        if tensor.dtype != "BF16" or len(tensor.shape) != 1 or not tensor.elements:
            return 0.0
        gains = 1 + np.concatenate([block.copy() for block in float_blocks(tensor, self._ours)])
        if (gains.view(np.uint32) & 0xFFFF).any():
            return 0.0
        return float(np.square(gains * thresholds.DTYPE_ROUNDING, dtype=np.float64).sum())

    def _has_same_hash(self, name: str, tensor: TensorInfo, other: TensorInfo) -> bool:
        ours = self._hashes.of_tensor(tensor)
        return bool(ours) and tensor.dtype == other.dtype and ours == self._their_hash(name, other)

    def _their_hash(self, name: str, other: TensorInfo) -> str | None:
        return self._hashes.of_tensor(other)

    def _has_same_bits(self, name: str, tensor: TensorInfo, other: TensorInfo) -> bool:
        return all(
            map(
                np.array_equal,
                self._ours.blocks(tensor, BLOCK_ELEMENTS),
                self._theirs.blocks(other, BLOCK_ELEMENTS),
            )
        )

    def is_dead_in_reference(self, module: str) -> bool:
        other = self._tensors.get(canonical(f"{module}.weight"))
        return other is not None and is_dead(other, self._theirs)

    def _blocks(
        self, name: str, tensor: TensorInfo, other: TensorInfo
    ) -> Iterator[tuple[Floats, Floats]]:
        blocks = (float_blocks(tensor, self._ours), float_blocks(other, self._theirs))
        for ours, theirs in zip(*blocks, strict=False):
            yield ours[: len(theirs)], theirs[: len(ours)]


def float_blocks(tensor: TensorInfo, reader: Reader) -> Iterator[Floats]:
    return (as_floats(block, tensor.dtype) for block in reader.blocks(tensor, BLOCK_ELEMENTS))


def is_dead(tensor: TensorInfo, reader: Reader) -> bool:
    """Whether a float tensor is all zeros."""
    if tensor.dtype not in WIDE_FLOATS:
        return False
    return not any(
        as_floats(block, tensor.dtype).any() for block in reader.blocks(tensor, _SAMPLE_ELEMENTS)
    )
