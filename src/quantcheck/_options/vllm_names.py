"""The model classes, flags and flag values that each vLLM release knows."""

import tomllib
from functools import cache
from importlib import resources
from typing import Literal

from quantcheck._schema.problems import Release, Scope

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
    """Each name, with the releases that have it."""
    return {
        name: Scope(_release(span.split()[0]), _release(span.split()[1]))
        for span, names in _tables()[kind].items()
        for name in names.split()
    }


@cache
def _tables() -> dict[str, dict[str, str]]:
    return tomllib.loads(resources.files(__package__).joinpath("vllm_names.toml").read_text())


def _release(text: str) -> Release:
    major, minor = text.split(".")
    return int(major), int(minor)
