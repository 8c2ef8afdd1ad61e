"""The names of a recording's own files. No other file is removed or replaced with it."""

import re

from quantcheck._checkpoint.locate import MANIFEST, SEAL

_EXPORTED = re.compile(
    r"(hidden-\d+|probes-\w+|head|streams|replayed|experts|embedding|tower|side)\.safetensors"
)
# The second is what safetensors leaves if it is killed while it writes.
_CACHE_ONLY = re.compile(r"traced-\d+\.safetensors|\.tmp[A-Za-z0-9]{6}")


def is_exported_tensor_file(name: str) -> bool:
    return _EXPORTED.fullmatch(name) is not None


def is_cached_file(name: str) -> bool:
    return name in (MANIFEST, SEAL) or bool(
        _EXPORTED.fullmatch(name) or _CACHE_ONLY.fullmatch(name)
    )
