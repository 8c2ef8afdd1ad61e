"""One pass over a checkpoint's values, which leaves a few numbers for each tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantcheck._checkpoint.hashes import Digest, Hashes, readers, unquantized_parts
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.streaming import (
    FLOATS,
    Bits,
    FloatBits,
    HashingReader,
    Reader,
    largest_magnitude,
)
from quantcheck._lint.module_map import ModuleMap

_SAMPLE = 2048


class Scales(NamedTuple):
    """A summary of a scale tensor's magnitudes. The median is of a sample of the nonzero ones."""

    elements: int
    zeros: int
    median: float
    peak: float


class Codes(NamedTuple):
    """A summary of a tensor of weights or zero points."""

    is_finite: bool
    # The one bit pattern, if all elements have the same.
    constant: int | None
    # For packed integers, a sample's shares in the lowest and the highest quarter of their range.
    tails: tuple[float, float] = (0.0, 0.0)


Scanned = dict[str, Scales | Codes]
_Tensors = list[tuple[str, TensorInfo]]


def scan(
    module_map: ModuleMap, hashes: Hashes | None, on_progress: Callable[[float], None]
) -> Scanned:
    """Summarize every tensor, in file order. The same read stores each file's hash in `hashes`."""
    checkpoint, files = module_map.checkpoint, defaultdict[Path, _Tensors](list)
    for name, tensor in sorted(checkpoint.tensors.items(), key=lambda entry: entry[1].start):
        if tensor.bytes:
            files[tensor.file].append((name, tensor))
    packed = {
        f"{projection.name}.{projection.choice.layout.codes}": projection.choice.layout.bits
        for fused in module_map.fused_modules
        for projection in fused.projections
        if projection.choice.layout.is_packed_integer and not projection.choice.layout.is_signed
    }
    scanned: Scanned = {}
    parts = unquantized_parts(checkpoint) if hashes else {}

    def with_hash(path: Path, digest: Digest) -> None:
        with HashingReader(checkpoint, path, digest) as reader:
            scanned.update(_each(reader, files[path], packed))
            reader.finish()

    def read(path: Path) -> None:
        if hashes:
            # The reader says what is wrong with a file that has gone.
            with suppress(OSError):
                hashes.of(path, parts[path], with_hash)
        if files[path][-1][0] not in scanned:
            with Reader(checkpoint) as reader:
                scanned.update(_each(reader, files[path], packed))

    with readers() as pool:
        for count, _ in enumerate((pool.map if hashes else map)(read, sorted(files)), start=1):
            on_progress(count / len(files))
    return {name: scanned[name] for name in checkpoint.tensors if name in scanned}


def _each(reader: Reader, tensors: _Tensors, packed: dict[str, int]) -> Scanned:
    found: Scanned = {}
    for name, tensor in tensors:
        if (floats := _scale_format(name, tensor)) is not None:
            found[name] = _scales(reader.blocks(tensor), floats)
        else:
            found[name] = _codes(reader.blocks(tensor), tensor, packed.get(name))
    return found


def _scale_format(name: str, tensor: TensorInfo) -> FloatBits | None:
    if "scale" not in name.rpartition(".")[2]:
        return None
    return FLOATS.get("F8_E8M0" if tensor.dtype == "U8" else tensor.dtype)


def _scales(blocks: Iterator[Bits], floats: FloatBits) -> Scales:
    count = zeros = peak = median = 0
    for block in blocks:
        magnitudes = block & floats.mask
        live = int(np.count_nonzero(magnitudes))
        if live and not median:
            sample = magnitudes if live == len(block) else magnitudes[magnitudes != 0]
            sample = np.sort(sample[:: 1 + live // 64])
            median = int(sample[len(sample) // 2])
        count, zeros = count + len(block), zeros + len(block) - live
        peak = max(peak, int(magnitudes.max()))
    return Scales(count, zeros, floats.value(median), floats.value(peak))


def _codes(blocks: Iterator[Bits], tensor: TensorInfo, packed_bits: int | None) -> Codes:
    floats = FLOATS.get(tensor.dtype)
    is_finite, constant, tails = True, None, (0.0, 0.0)
    for index, block in enumerate(blocks):
        if index == 0:
            constant = int(block[0])
            tails = _tails(block) if packed_bits in (4, 8) else tails
        if constant is not None and (block[-1] != constant or (block != constant).any()):
            constant = None
        if floats is not None:
            is_finite = is_finite and largest_magnitude(block, floats) < floats.not_finite
        elif constant is None:
            # No integer is out of range, so the rest has nothing to add.
            break
    return Codes(is_finite, constant, tails)


def _tails(block: Bits) -> tuple[float, float]:
    """Sample `Codes.tails` from each byte's top two bits, which are a 4- or 8-bit code's too."""
    octets = block.view(np.uint8)
    sample = octets[:: (len(octets) // _SAMPLE) | 1]
    low, high = np.count_nonzero(sample < 64), np.count_nonzero(sample >= 192)
    return float(low / len(sample)), float(high / len(sample))
