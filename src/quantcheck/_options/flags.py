"""An engine's flags, from keywords and from a pasted `vllm serve` command."""

import argparse
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from quantcheck._errors import QuantcheckError
from quantcheck._options.declared import Flags, Pasted
from quantcheck._options.option import checked, flag, options_of, spelled, stated
from quantcheck._options.pasted import flag_name, spelled_out

EngineName = Literal["vllm", "transformers"]
_SECRET_FLAGS = ("--api-key", "--hf-token")


@dataclass(frozen=True, kw_only=True)
class EngineFlags(Flags):
    # Those that only vLLM's parser knows.
    extra: tuple[str, ...] = ()

    def argv(self) -> list[str]:
        """The flags as a command line."""
        return [*spelled(stated(self, Flags)), *self.extra]

    def shown(self) -> list[str]:
        """`argv` for reports and messages, without the secrets that a pasted command may hold."""
        words, is_secret = [], False
        for word in self.argv():
            name, equals, _ = word.partition("=")
            if word.startswith("-"):
                is_secret = name in _SECRET_FLAGS
                words.append(f"{name}=***" if is_secret and equals else word)
            else:
                words.append("***" if is_secret else word)
        return words

    def for_reference(self) -> "EngineFlags":
        """In the same place: placement is inherited, and nothing that changes numbers."""
        return replace(self, dtype=None, kv_cache_dtype=None, quantization=None, extra=())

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

    @property
    def ranks(self) -> int:
        return (self.tensor_parallel_size or 1) * (self.pipeline_parallel_size or 1)

    @property
    def trusts_code(self) -> bool:
        return bool(self.trust_remote_code)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QuantcheckError(f"Bad engine flags: {message}.")


def _known_flags() -> argparse.ArgumentParser:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, option in options_of(Flags).items():
        action: Any = argparse.BooleanOptionalAction if option.typed is bool else "store"
        parser.add_argument(*filter(None, (flag(name), option.short)), action=action)
    return parser
