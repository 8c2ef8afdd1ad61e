"""An engine's flags, from keywords and from a pasted `vllm serve` command."""

import argparse
import math
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from quantcheck._errors import QuantcheckError
from quantcheck._files import json_or_text, require_shallow
from quantcheck._options import roles
from quantcheck._options.arguments import Argument, arguments_of, argv_of
from quantcheck._options.declared import Flags, Pasted
from quantcheck._options.masking import Masked
from quantcheck._options.option import checked, explicit_options, flag, options_argv, options_of
from quantcheck._options.pasted import serve_command
from quantcheck._options.shell import refusal


@dataclass(frozen=True, kw_only=True, repr=False)
class EngineFlags(Flags):
    """The flags and environment variables that an engine is started with."""

    # The arguments that only vLLM's parser knows.
    extra: tuple[str, ...] = ()
    # The `NAME=value` pairs before a pasted command. They are for the engine's process.
    environment: tuple[tuple[str, str], ...] = ()
    # The folder on this machine for each flag that may name a Hub id, such as --tokenizer.
    folders: tuple[tuple[str, str], ...] = ()
    # The model that a pasted command names, whose place QUANT takes.
    pasted_model: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"<engine flags {shlex.join(self.shown())}>"

    def argv(self) -> list[str]:
        """The flags as a command line."""
        return [*options_argv(explicit_options(self, Flags)), *self.extra]

    def shown(self) -> list[str]:
        """The `NAME=value` variables and then `argv`, masked for reports and messages."""
        masked = Masked(self.argv(), self.environment)
        return [*masked.assignments, *masked.argv]

    def scrubbed(self, text: str) -> str:
        """An engine's log or error, without the values that `shown` masks."""
        return Masked(self.argv(), self.environment).scrubbed(text)

    def for_reference(self) -> "EngineFlags":
        """The reference's flags: placement, speculation, chat and Hub access, nothing numeric."""
        return replace(
            self.only((*roles.SPECULATION, *roles.CHAT, *roles.HUB_ACCESS, *roles.DATA_PARALLEL)),
            dtype=None,
            kv_cache_dtype=None,
            quantization=None,
            environment=tuple(pair for pair in self.environment if roles.is_placement(pair[0])),
            pasted_model=None,
        )

    def only(self, names: Container[str]) -> "EngineFlags":
        """A copy with no other flags than these in `extra`."""
        kept = (argument for argument in self.arguments if argument.positive_name in names)
        folders = tuple((name, folder) for name, folder in self.folders if name in names)
        return replace(self, extra=tuple(argv_of(kept)), folders=folders)

    def without(self, names: Container[str]) -> "EngineFlags":
        """A copy with none of these flags in `extra`."""
        return self.only([name for name in (*self.names, *dict(self.folders)) if name not in names])

    def changed(self, values: dict[str, Any]) -> "EngineFlags":
        """A copy with these options set. One that is turned off is as if left out."""
        stored: dict[str, Any] = {
            name: value or None for name, value in checked(values, Flags).items()
        }
        return replace(self, **stored)

    def followed_by(self, pasted: Pasted) -> "EngineFlags":
        """Return these flags with a pasted command line on top."""
        command = serve_command(pasted)
        known, rest = _known_flags().parse_known_args(argv_of(command.arguments))
        return replace(
            self.changed(vars(known)),
            extra=(*self.extra, *rest),
            environment=tuple((dict(self.environment) | command.environment).items()),
            pasted_model=command.model or self.pasted_model,
        )

    @property
    def arguments(self) -> list[Argument]:
        """`extra`, flag by flag."""
        return arguments_of(self.extra)

    @property
    def names(self) -> list[str]:
        """The flags in `extra`, each once and in its positive form."""
        return list(dict.fromkeys(argument.positive_name for argument in self.arguments))

    def is_on(self, wanted: str) -> bool:
        """Whether `extra` turns a switch on. Of `--x` and `--no-x`, the later wins."""
        named = [argument.name for argument in self.arguments if argument.positive_name == wanted]
        return named[-1:] == [wanted]

    def extra_values(self, wanted: str) -> tuple[str, ...]:
        """The values that `extra` gives a flag. Of two mentions, the later wins."""
        mentions = [found for found in self.arguments if found.name == wanted and not found.key]
        return mentions[-1].values if mentions else ()

    def extra_value(self, wanted: str) -> str | None:
        """A flag's value. For one that names a model's files, it is their folder once found."""
        return dict(self.folders).get(wanted) or next(iter(self.extra_values(wanted)), None)

    def extra_object(self, wanted: str) -> dict[str, Any]:
        """The JSON object that `extra` gives a flag. As in vLLM, dotted keys replace the whole."""
        dotted = [found for found in self.arguments if found.name == wanted and found.key]
        found: Any = {}
        for argument in dotted:
            found = merged(found, _nested(argument))
        if not dotted and (text := self.extra_value(wanted)) not in (None, "", "None"):
            found = json_or_text(text or "")
        if not isinstance(found, dict):
            raise QuantcheckError(
                f"""{wanted} needs a JSON object, in single quotes: '{{"key": "value"}}'."""
            )
        require_shallow(found, wanted)
        return found

    @property
    def max_images(self) -> float:
        """The most images that one prompt may have."""
        if self.is_on("--language-model-only"):
            return 0
        limit = self.extra_object("--limit-mm-per-prompt").get("image")
        count = limit.get("count") if isinstance(limit, dict) else limit
        return count if isinstance(count, int) else math.inf

    @property
    def speculation(self) -> tuple[str, ...]:
        """The arguments in `extra` that turn on speculative decoding."""
        return self.only(roles.SPECULATION).extra

    @property
    def cache_key(self) -> list[str]:
        """The arguments and variables that can change what an engine computes."""
        flags = replace(self.without(roles.HUB_ACCESS), gpu_memory_utilization=None)
        variables = (pair for pair in self.environment if not roles.is_placement(pair[0]))
        return [*flags.argv(), *map("=".join, (*variables, *self.folders))]

    @property
    def ranks(self) -> int:
        """The ranks of one data-parallel replica."""
        return (self.tensor_parallel_size or 1) * (self.pipeline_parallel_size or 1)

    @property
    def data_parallel_size(self) -> int:
        return self._count(roles.DATA_PARALLEL[0]) or 1

    @property
    def replicas_here(self) -> int:
        """The data-parallel replicas on the machines that one engine can reach."""
        local = self._count(roles.DATA_PARALLEL[1]) if self.is_on_one_machine else 0
        return local or self.data_parallel_size

    def _count(self, name: str) -> int:
        value = self.extra_value(name) or "0"
        if not value.isdecimal():
            raise QuantcheckError(f"{name} needs a whole number.")
        return int(value)

    @property
    def is_on_one_machine(self) -> bool:
        return self.extra_value("--distributed-executor-backend") != "ray"

    @property
    def trusts_code(self) -> bool:
        return bool(self.trust_remote_code)


def merged(
    below: dict[str, Any], above: dict[str, Any], into: Callable[[str], bool] = lambda _: True
) -> dict[str, Any]:
    """Deep-merge `above` into `below`. An object whose key `into` refuses is replaced whole."""
    both = dict(below)
    for key, value in above.items():
        if into(key) and isinstance(value, dict) and isinstance(below.get(key), dict):
            value = merged(below[key], value, into)
        both[key] = value
    return both


def _nested(argument: Argument) -> dict[str, Any]:
    """The object that `--flag.a.b value` stands for. After `--flag.a+` comes a list."""
    text = "".join(argument.values[:1])
    value: Any = text.split(",") if argument.key.endswith("+") else json_or_text(text)
    for part in reversed(argument.key.removesuffix("+").split(".")):
        value = {part: value}
    return value


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise refusal(message)


def _known_flags() -> argparse.ArgumentParser:
    """A parser for the flags that `Flags` declares."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, option in options_of(Flags).items():
        action: Any = argparse.BooleanOptionalAction if option.typed is bool else "store"
        parser.add_argument(flag(name), action=action)
    return parser
