"""One pass over a checkpoint's values, which leaves a few numbers for each tensor."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.streaming import FLOATS, Bits, FloatBits, Reader, largest_magnitude
from quantcheck._lint.survey import Survey

_SAMPLE = 2048
_BYTES_BETWEEN_UPDATES = 2**28


class Scales(NamedTuple):
    """Magnitudes. The median is of a sample of those that are not zero."""

    elements: int
    zeros: int
    median: float
    peak: float


class Codes(NamedTuple):
    """Weights, or zero points."""

    is_finite: bool
    # The one bit pattern, if all elements have the same.
    constant: int | None
    # For packed integers, a sample's shares in the lowest and the highest quarter of their range.
    tails: tuple[float, float] = (0.0, 0.0)


Scanned = dict[str, Scales | Codes]


def scan(survey: Survey, on_progress: Callable[[float], None]) -> Scanned:
    """In the files' own order, whatever order the rules want them in."""
    packed = {
        f"{member.name}.{member.choice.layout.codes}": member.choice.layout.bits
        for unit in survey.units
        for member in unit.members
        if member.choice.layout.is_packed_integer and not member.choice.layout.is_signed
    }
    scanned: Scanned = {}
    total, done, shown = survey.checkpoint.weight_bytes, 0, 0
    with Reader(survey.checkpoint) as reader:
        for name, tensor in survey.checkpoint.tensors.items():
            if (size := tensor.bytes) == 0:
                continue
            floats = _scale_format(name, tensor)
            if floats is not None:
                scanned[name] = _scales(reader.blocks(tensor), floats)
            else:
                scanned[name] = _codes(reader.blocks(tensor), tensor, packed.get(name))
            if (done := done + size) > shown + _BYTES_BETWEEN_UPDATES:
                shown = done
                on_progress(done / total)
    return scanned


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
    """A byte's top two bits are those of a 4-bit code, or of an 8-bit one."""
    octets = block.view(np.uint8)
    sample = octets[:: (len(octets) // _SAMPLE) | 1]
    low, high = np.count_nonzero(sample < 64), np.count_nonzero(sample >= 192)
    return float(low / len(sample)), float(high / len(sample))
