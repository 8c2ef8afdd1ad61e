"""The model classes, flags and flag values that each vLLM release knows."""

import tomllib
from functools import cache
from importlib import resources
from typing import Literal

from quantcheck._schema.problems import NEWEST, OLDEST, Scope, release_of

Kind = Literal[
    "classes",
    "quantization",
    "kv_cache_dtype",
    "engine_flags",
    "server_flags",
    "flags_with_no_opposite",
]


@cache
def known(kind: Kind) -> dict[str, Scope]:
    """Each name of this kind, with the vLLM releases that have it."""
    return {
        name: Scope(release_of(span) or OLDEST, release_of(span.split()[1]) or NEWEST)
        for span, names in _tables()[kind].items()
        for name in names.split()
    }


@cache
def _tables() -> dict[str, dict[str, str]]:
    return tomllib.loads(resources.files(__package__).joinpath("vllm_names.toml").read_text())
