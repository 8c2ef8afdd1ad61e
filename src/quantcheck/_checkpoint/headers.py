"""A safetensors header, held to the rules of the library that vLLM loads it with.

That library gives no offsets and needs the whole file. Lint needs offsets, from the header alone.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from quantcheck._errors import DamagedFileError, trying_to

_LONGEST_HEADER = 100_000_000
_BITS = (
    {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BF16": 16, "C64": 64}
    | {f"{kind}{bits}": bits for kind in "IU" for bits in (8, 16, 32, 64)}
    | {f"F8_{kind}": 8 for kind in ("E4M3", "E5M2", "E8M0", "E4M3FNUZ", "E5M2FNUZ")}
    | {f"F{bits}": bits for bits in (16, 32, 64)}
)
WIDE_FLOATS = frozenset({"BF16", "F16", "F32", "F64"})


class TensorInfo(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    # Where its bytes begin in the file.
    start: int = 0

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """The bits that one element takes."""
        return _BITS[self.dtype]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _BITS[self.dtype] // 8


_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[_Size, _Size]


_NAMES = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(_Entry)
_METADATA = msgspec.json.Decoder(dict[str, str] | None)


def read_header(
    shard: Path, read: Callable[[int, int], tuple[bytes, int]]
) -> dict[str, TensorInfo]:
    """A shard's tensors by name, in the file's order. Raises DamagedFileError.

    `read(start, length)` returns those bytes of the shard, and the shard's size.
    """
    try:
        with trying_to("read", shard, DamagedFileError):
            try:
                return _parse(shard, read)
            except FileNotFoundError:
                raise DamagedFileError(f"The shard {shard} is missing.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        reason = "its header is nested too deeply" if isinstance(error, RecursionError) else error
        raise DamagedFileError(f"{shard} is truncated or damaged ({reason!s:.300}).") from None


def _parse(shard: Path, read: Callable[[int, int], tuple[bytes, int]]) -> dict[str, TensorInfo]:
    prefix, size = read(0, 8)
    if prefix == b"version ":
        raise ValueError("it is a Git LFS pointer: run git lfs pull")
    length = int.from_bytes(prefix, "little")
    if not 0 < length <= min(_LONGEST_HEADER, size - 8):
        raise ValueError(f"it has {size:,} bytes, and declares a header of {length:,}")
    raw = _NAMES.decode(read(8, length)[0])
    _METADATA.decode(raw.pop("__metadata__", b"null"))
    entries = [(_ENTRY.decode(text), name) for name, text in raw.items()]
    entries.sort(key=lambda pair: pair[0].data_offsets)
    tensors, position = {}, 0
    for entry, name in entries:
        start, end = entry.data_offsets
        if entry.dtype not in _BITS:
            raise ValueError(f"{name} has the unknown dtype {entry.dtype}")
        if start != position:
            how = "overlaps the tensor before it" if start < position else "follows a gap"
            raise ValueError(f"{name} {how}")
        if (end - start) * 8 != math.prod(entry.shape) * _BITS[entry.dtype]:
            raise ValueError(f"{name} takes {end - start:,} bytes, which its shape does not fill")
        tensors[name] = TensorInfo(shard, entry.dtype, entry.shape, 8 + length + start)
        position = end
    if 8 + length + position != size:
        raise ValueError(f"it has {size:,} bytes, and its header needs {8 + length + position:,}")
    return tensors
