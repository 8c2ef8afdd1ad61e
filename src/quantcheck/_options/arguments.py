"""A vLLM command line as flags with their values, and what each flag takes."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any, Literal

# `settings` is a JSON object about the model or its kernels. A `private` value can hold a secret.
ValueKind = Literal["switch", "number", "name", "path", "settings", "private"]
# argparse takes a negative number, or an argument with a space, for a value.
_FLAG = re.compile(r"--?[^\W\d][^\s=]*(=.*)?", re.DOTALL)


@dataclass(frozen=True, slots=True, repr=False)
class Argument:
    """One flag with its values, as in `--hf-overrides.rope_theta 1e6`."""

    # Empty for values that come before any flag.
    name: str
    # The dotted key that sets one part of a JSON object.
    key: str = ""
    values: tuple[str, ...] = ()
    # Whether it was written as `--name=value`.
    is_joined: bool = False

    @property
    def positive_name(self) -> str:
        """The flag's name, with `--no-x` as `--x`."""
        return re.sub("^--no-", "--", self.name)

    @property
    def kind(self) -> ValueKind | None:
        """What the flag takes, or None for a flag that no known vLLM release has."""
        return _kinds().get(self.positive_name)

    @property
    def takes_a_list(self) -> bool:
        return self.name in _table()["lists"].split()

    @property
    def argv(self) -> list[str]:
        flag = f"{self.name}.{self.key}" if self.key else self.name
        if self.is_joined:
            return [f"{flag}={self.values[0]}", *self.values[1:]]
        return [flag, *self.values] if flag else list(self.values)


def is_flag(arg: str) -> bool:
    return _FLAG.fullmatch(arg) is not None


def arguments_of(argv: Iterable[str]) -> list[Argument]:
    """Group a command line into flags, each with the values that follow it."""
    groups: list[list[str]] = []
    for arg in argv:
        if is_flag(arg):
            groups.append([arg])
        elif groups:
            groups[-1].append(arg)
        else:
            groups.append(["", arg])
    return [_argument(flag, values) for flag, *values in groups]


def _argument(arg: str, values: list[str]) -> Argument:
    flag, equals, joined = arg.partition("=")
    name, _, key = flag.partition(".")
    return Argument(name, key, (joined, *values) if equals else tuple(values), bool(equals))


def argv_of(arguments: Iterable[Argument]) -> list[str]:
    return [arg for argument in arguments for arg in argument.argv]


def aliases() -> dict[str, str]:
    """Each flag's other names, such as -tp, with the name that they stand for."""
    return _table()["aliases"]


@cache
def _kinds() -> dict[str, ValueKind]:
    return {name: kind for kind, names in _table()["kinds"].items() for name in names.split()}


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("vllm_flags.toml").read_text())
