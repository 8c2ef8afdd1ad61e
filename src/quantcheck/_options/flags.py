"""An engine's flags, from keywords and from a pasted `vllm serve` command."""

import argparse
import json
import math
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from quantcheck._errors import QuantcheckError
from quantcheck._files import parse_json, require_shallow
from quantcheck._options.declared import Flags, Pasted
from quantcheck._options.masking import Masked
from quantcheck._options.option import checked, flag, options_of, spelled, stated
from quantcheck._options.pasted import flag_name, spelled_out

EngineName = Literal["vllm", "transformers"]
_SPECULATION = ("--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens")


@dataclass(frozen=True, kw_only=True, repr=False)
class EngineFlags(Flags):
    # Those that only vLLM's parser knows.
    extra: tuple[str, ...] = ()
    # The `NAME=value` words before a pasted command, as pairs. They are for the engine's process.
    environment: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        return f"<engine flags {shlex.join(self.shown())}>"

    def argv(self) -> list[str]:
        """The flags as a command line."""
        return [*spelled(stated(self, Flags)), *self.extra]

    def shown(self) -> list[str]:
        """The `NAME=value` words and then `argv`, masked for reports and messages."""
        masked = Masked(self.argv(), self.environment)
        return [*masked.assignments, *masked.argv]

    def scrubbed(self, text: str) -> str:
        """An engine's log or error, without the values that `shown` masks."""
        return Masked(self.argv(), self.environment).scrubbed(text)

    def for_reference(self) -> "EngineFlags":
        """Placement and speculation are inherited, and nothing that changes numbers."""
        return replace(
            self, dtype=None, kv_cache_dtype=None, quantization=None, extra=self.speculation
        )

    def changed(self, values: dict[str, Any]) -> "EngineFlags":
        """With these on top. One that is turned off is as if left out."""
        stored: dict[str, Any] = {name: it or None for name, it in checked(values, Flags).items()}
        return replace(self, **stored)

    def followed_by(self, argv: Pasted) -> "EngineFlags":
        """These flags with a pasted command line on top."""
        known, rest = _known_flags().parse_known_args(spelled_out(argv))
        return replace(self.changed(vars(known)), extra=(*self.extra, *rest))

    def extra_value(self, wanted: str) -> str | None:
        """The value that `extra` gives a flag, in either `--flag x` or `--flag=x` form."""
        return self.extra_values(wanted).get("")

    def extra_values(self, wanted: str) -> dict[str, str | None]:
        """By dotted key, with "" for the whole flag. Of two, the later wins."""
        found = {}
        for word, following in zip(self.extra, (*self.extra[1:], None), strict=False):
            name, equals, value = word.partition("=")
            if flag_name(word) == wanted:
                found[name[len(wanted) + 1 :]] = value if equals else following
        return found

    def extra_object(self, wanted: str) -> dict[str, Any]:
        """The JSON object that `extra` gives a flag, whole or by dotted keys."""
        found: dict[str, Any] = {}
        for key, text in self.extra_values(wanted).items():
            value: Any = text
            with suppress(ValueError):
                value = parse_json(text or "")
            for part in reversed(key.split(".") if key else ()):
                value = {part: value}
            if not isinstance(value, dict):
                raise QuantcheckError(f"{wanted} needs a JSON object: {json.dumps(text):.80}.")
            require_shallow(value, wanted)
            found = merged(found, value)
        return found

    @property
    def most_pictures(self) -> float:
        """In one prompt."""
        if "--language-model-only" in self.extra:
            return 0
        limit = self.extra_object("--limit-mm-per-prompt").get("image")
        count = limit.get("count") if isinstance(limit, dict) else limit
        return count if isinstance(count, int) else math.inf

    @property
    def speculation(self) -> tuple[str, ...]:
        """The words of `extra` that ask for it."""
        words, is_ours = [], False
        for word in self.extra:
            is_ours = flag_name(word) in _SPECULATION if word.startswith("-") else is_ours
            words += [word] * is_ours
        return tuple(words)

    @property
    def ranks(self) -> int:
        return (self.tensor_parallel_size or 1) * (self.pipeline_parallel_size or 1)

    @property
    def is_on_one_machine(self) -> bool:
        return self.extra_value("--distributed-executor-backend") != "ray"

    @property
    def trusts_code(self) -> bool:
        return bool(self.trust_remote_code)


def merged(
    below: dict[str, Any], above: dict[str, Any], into: Callable[[str], bool] = lambda _: True
) -> dict[str, Any]:
    """An object whose key `into` takes is merged with the one below it. Others replace theirs."""
    both = dict(below)
    for key, value in above.items():
        if into(key) and isinstance(value, dict) and isinstance(below.get(key), dict):
            value = merged(below[key], value, into)
        both[key] = value
    return both


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QuantcheckError(f"Bad engine flags: {message}.")


def _known_flags() -> argparse.ArgumentParser:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, option in options_of(Flags).items():
        action: Any = argparse.BooleanOptionalAction if option.typed is bool else "store"
        parser.add_argument(*filter(None, (flag(name), option.short)), action=action)
    return parser
