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
_MOST_OPEN_FILES = 8


@dataclass(frozen=True, slots=True)
class FloatBits:
    exponent: int
    mantissa: int
    # The least magnitude that is infinite or NaN.
    not_finite: int

    @property
    def mask(self) -> int:
        return (1 << self.exponent + self.mantissa) - 1

    def value(self, magnitude: int) -> float:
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
    """Unsigned, the maximum is the largest negative number if there is one. Signed, positive."""
    return max(int(block.max()) & floats.mask, int(block.view(_SIGNED[block.itemsize]).max()))


def as_floats(block: Bits, dtype: str) -> NDArray[np.float32]:
    """For 16 bits or more."""
    if dtype == "BF16":
        return (block.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return block.view(f"<f{block.itemsize}").astype(np.float32)


class Reader:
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
        """Each block overwrites the last. `elements` fixes their length, to pair two tensors."""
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
                    yield from (data[n : n + step].view(dtype) for n in range(0, len(data), step))
                return
            for position in range(start, end, step):
                block = self._buffer[: min(step, end - position)]
                file.seek(position)
                if file.readinto(block.data) != len(block):
                    raise DamagedFileError(f"{tensor.file} was cut short while it was being read.")
                yield block.view(dtype)

    def _open(self, path: Path) -> FileIO | None:
        if path not in self._files:
            if len(self._files) >= _MOST_OPEN_FILES:
                self.__exit__()
            is_remote = self._checkpoint.remote is not None and not path.exists()
            self._files[path] = None if is_remote else FileIO(path)
        return self._files[path]


class HashingReader(Reader):
    """Of one file's tensors, in their order. What is passed over is read for the hash alone."""

    def __init__(self, checkpoint: Checkpoint, path: Path, digest: Digest) -> None:
        super().__init__(checkpoint)
        self._path, self._digest = path, digest

    def blocks(self, tensor: TensorInfo, elements: int | None = None) -> Iterator[Bits]:
        self._read_up_to(tensor.start)
        return map(self._hashed, super().blocks(tensor, elements))

    def finish(self) -> None:
        self._read_up_to(self._path.stat().st_size)

    def _read_up_to(self, end: int) -> None:
        start = self._digest.position
        for block in super().blocks(TensorInfo(self._path, "U8", (end - start,), start)):
            self._hashed(block)

    def _hashed(self, block: Bits) -> Bits:
        self._digest.update(block.data)
        return block
