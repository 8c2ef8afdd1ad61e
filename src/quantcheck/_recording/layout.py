"""The names of a recording's own files. No other file is removed or replaced with it.

A check may store its tensors as `check-NAME.safetensors`, which needs no entry here. NAME is made
of ASCII letters, digits, `_` and `-`.
"""

import re

from quantcheck._checkpoint.locate import MANIFEST, SEAL

_EXPORTED = re.compile(
    r"(hidden-\d+|probes-\w+|head|streams|replayed|experts|embedding|tower|side"
    r"|check-[A-Za-z0-9_-]+)\.safetensors"
)
# The second is what safetensors leaves if it is killed while it writes.
_CACHE_ONLY = re.compile(r"traced-\d+\.safetensors|\.tmp[A-Za-z0-9]{6}")


def is_exported_tensor_file(name: str) -> bool:
    """Whether a file holds tensors that `record --out` copies out of the cache."""
    return _EXPORTED.fullmatch(name) is not None


def is_cached_file(name: str) -> bool:
    """Whether a file in a cache entry's folder is the entry's own, and so is removed with it."""
    return name in (MANIFEST, SEAL) or bool(
        _EXPORTED.fullmatch(name) or _CACHE_ONLY.fullmatch(name)
    )
