"""A tensor's values, a block at a time, as the bit patterns that they are stored as.

NumPy has no bfloat16 or FP8, and importing torch would take longer than the scan. A float's
magnitude sorts as its bits do, so maxima and medians need no conversion.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.hashes import Digest
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._errors import DamagedFileError, trying_to

Bits = NDArray[Any]
# Small enough to stay in the processor's cache between passes.
_BLOCK_BYTES = 2**19
_REMOTE_BLOCK_BYTES = 2**24
_MAX_OPEN_FILES = 8


@dataclass(frozen=True, slots=True)
class FloatBits:
    """A float format's bit layout: the widths of its exponent and mantissa."""

    exponent: int
    mantissa: int
    # The least magnitude that is infinite or NaN.
    not_finite: int

    @property
    def mask(self) -> int:
        return (1 << self.exponent + self.mantissa) - 1

    def value(self, magnitude: int) -> float:
        """The number that a bit pattern without its sign stands for."""
        if magnitude >= self.not_finite:
            return math.inf
        power, fraction = divmod(magnitude, 1 << self.mantissa)
        bias = (1 << self.exponent - 1) - 1
        if self.mantissa == 0:
            return math.ldexp(1, power - bias)
        whole = fraction + (1 << self.mantissa if power else 0)
        return math.ldexp(whole, max(power, 1) - bias - self.mantissa)


FLOATS = {
    "F64": FloatBits(11, 52, 0x7FF << 52),
    "F32": FloatBits(8, 23, 0xFF << 23),
    "BF16": FloatBits(8, 7, 0xFF << 7),
    "F16": FloatBits(5, 10, 0x1F << 10),
    "F8_E5M2": FloatBits(5, 2, 0x1F << 2),
    "F8_E4M3": FloatBits(4, 3, 0x7F),
    "F8_E8M0": FloatBits(8, 0, 0xFF),
}
_UNSIGNED = {8 * size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
_SIGNED = {size: np.dtype(f"<i{size}") for size in (1, 2, 4, 8)}


def largest_magnitude(block: Bits, floats: FloatBits) -> int:
    """The bit pattern, without its sign, of the largest magnitude in a block.

    As unsigned integers, the maximum is the largest negative float if there is one. As signed ones,
    it is the largest positive float.
    """
    return max(int(block.max()) & floats.mask, int(block.view(_SIGNED[block.itemsize]).max()))


def as_floats(block: Bits, dtype: str) -> NDArray[np.float32]:
    """Convert the bit patterns of floats of 16 bits or more to float32."""
    if dtype == "BF16":
        return (block.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return block.view(f"<f{block.itemsize}").astype(np.float32)


class Reader:
    """Reads a checkpoint's tensors in blocks, from disk or from the Hub."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._files: dict[Path, FileIO | None] = {}
        self._buffer = np.empty(_BLOCK_BYTES, np.uint8)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._files:
            if file := self._files.popitem()[1]:
                file.close()

    def blocks(self, tensor: TensorInfo, elements: int | None = None) -> Iterator[Bits]:
        """Yield a tensor's bit patterns in blocks, each of which overwrites the last.

        `elements` fixes the blocks' length, so that two tensors can be read in step.
        """
        dtype = _UNSIGNED.get(tensor.bits, _UNSIGNED[8])
        step = elements * dtype.itemsize if elements else _BLOCK_BYTES
        start, end = tensor.start, tensor.start + tensor.bytes
        with trying_to("read", tensor.file, DamagedFileError):
            file = self._open(tensor.file)
            if file is None:
                for position in range(start, end, _REMOTE_BLOCK_BYTES):
                    length = min(_REMOTE_BLOCK_BYTES, end - position)
                    data = np.frombuffer(
                        self._checkpoint.read(tensor.file, position, length)[0], np.uint8
                    )
                    yield from (
                        data[offset : offset + step].view(dtype)
                        for offset in range(0, len(data), step)
                    )
                return
            for position in range(start, end, step):
                block = self._buffer[: min(step, end - position)]
                file.seek(position)
                if file.readinto(block.data) != len(block):
                    raise DamagedFileError(f"{tensor.file} was cut short while it was being read.")
                yield block.view(dtype)

    def _open(self, path: Path) -> FileIO | None:
        if path not in self._files:
            if len(self._files) >= _MAX_OPEN_FILES:
                self.__exit__()
            is_remote = self._checkpoint.remote is not None and not path.exists()
            self._files[path] = None if is_remote else FileIO(path)
        return self._files[path]


class HashingReader(Reader):
    """Reads one file's tensors in their order, and hashes the whole file on the way."""

    def __init__(self, checkpoint: Checkpoint, path: Path, digest: Digest) -> None:
        super().__init__(checkpoint)
        self._path, self._digest = path, digest

    def blocks(self, tensor: TensorInfo, elements: int | None = None) -> Iterator[Bits]:
        self._read_up_to(tensor.start)
        return map(self._hashed, super().blocks(tensor, elements))

    def finish(self) -> None:
        """Hash what is left of the file."""
        self._read_up_to(self._path.stat().st_size)

    def _read_up_to(self, end: int) -> None:
        start = self._digest.position
        for block in super().blocks(TensorInfo(self._path, "U8", (end - start,), start)):
            self._hashed(block)

    def _hashed(self, block: Bits) -> Bits:
        self._digest.update(block.data)
        return block
