"""The count sketches that a recording up to format 5 has of some of the reference's tensors.

Each block of values is given fixed signs and folded to 512 sums. That is linear and keeps lengths,
so two sketches differ by what their tensors do, to within a few percent of it. The signs, the
block and the width are part of the recording's format.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.hashes import Hashes
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.streaming import Reader
from quantcheck._checkpoint.weightless import DEAD
from quantcheck._lint.drift.pairing import BLOCK_ELEMENTS, Floats, Pairing, float_blocks

_WIDTH = 512
# Under this prefix is the SHA-256 of a tensor's bytes.
_DIGEST = "digest/"


def sketch(block: Floats) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        signed = np.pad(block * _signs()[: len(block)], (0, -len(block) % _WIDTH))
        return signed.reshape(-1, _WIDTH).sum(0)


class SketchedPairing(Pairing):
    """A Pairing with a recording's sketches in place of the reference's weights."""

    def __init__(self, reference: Checkpoint, ours: Reader, path: Path, hashes: Hashes) -> None:
        super().__init__(reference, ours, ours, hashes)
        with safe_open(path, "numpy") as file:
            # A later format's own sketches are under other prefixes, and are not for lint.
            names = [name for name in file.offset_keys() if _is_for_lint(name)]
            self._sketches = {name: file.get_tensor(name) for name in names}

    def change(self, name: str, tensor: TensorInfo) -> float | None:
        return super().change(name, tensor) if canonical(name) in self._sketches else None

    def _their_hash(self, name: str, other: TensorInfo) -> str | None:
        return bytes(self._sketches.get(_DIGEST + name, b"")).hex()

    def _has_same_bits(self, name: str, tensor: TensorInfo, other: TensorInfo) -> bool:
        if _DIGEST + name in self._sketches:
            return np.array_equal(self._sketches[_DIGEST + name], _digest(tensor, self._ours))
        # A recording need not have digests.
        change = self.change(name, tensor)
        return change is not None and change <= thresholds.SKETCH_ROUNDING

    def is_dead_in_reference(self, module: str) -> bool:
        return DEAD + canonical(f"{module}.weight") in self._sketches

    def _blocks(
        self, name: str, tensor: TensorInfo, other: TensorInfo
    ) -> Iterator[tuple[Floats, Floats]]:
        blocks = zip(self._sketches.get(name, ()), float_blocks(tensor, self._ours), strict=False)
        for number, (theirs, ours) in enumerate(blocks):
            length = min(BLOCK_ELEMENTS, other.elements - number * BLOCK_ELEMENTS)
            # A sketch can't be cut to a shorter block.
            if len(ours) >= length:
                yield sketch(ours[:length]), theirs


@contextmanager
def paired(
    quantized: Checkpoint, reference: Checkpoint, hashes: Hashes | None
) -> Iterator[Pairing]:
    """Pair QUANT with the reference's weights, or with a recording's sketches of them."""
    with Reader(quantized) as ours, Reader(reference) as theirs:
        path, hashes = reference.sketches, hashes or Hashes(None)
        if path:
            yield SketchedPairing(reference, ours, path, hashes)
        else:
            yield Pairing(reference, ours, theirs, hashes)


def _is_for_lint(name: str) -> bool:
    return "/" not in name or name.startswith((DEAD, _DIGEST))


def _digest(tensor: TensorInfo, reader: Reader) -> Any:
    digest = hashlib.sha256()
    for block in reader.blocks(tensor):
        digest.update(block.data)
    return np.frombuffer(digest.digest(), np.uint8)


@cache
def _signs() -> Floats:
    """The sketch's signs. They come from a hash, which is the same in every release of NumPy."""
    bits = np.frombuffer(hashlib.shake_128(b"quantcheck").digest(BLOCK_ELEMENTS // 8), np.uint8)
    return np.where(np.unpackbits(bits), np.float32(-1), np.float32(1))
