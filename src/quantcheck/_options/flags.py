"""An engine's flags, from keywords and from a pasted `vllm serve` command."""

import argparse
import shlex
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from quantcheck._errors import QuantcheckError
from quantcheck._options.declared import Flags, Pasted
from quantcheck._options.option import checked, flag, options_of, spelled, stated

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
        """bf16 in the same place: placement is inherited, and nothing that changes numbers."""
        return replace(self, dtype="bfloat16", kv_cache_dtype=None, quantization=None, extra=())

    def changed(self, values: dict[str, Any]) -> "EngineFlags":
        """With these on top. One that is turned off is as if left out."""
        stored: dict[str, Any] = {name: it or None for name, it in checked(values, Flags).items()}
        return replace(self, **stored)

    def followed_by(self, argv: Pasted) -> "EngineFlags":
        """These flags with a pasted command line on top."""
        try:
            argv = shlex.split(argv.replace("\\\n", " ")) if isinstance(argv, str) else list(argv)
        except ValueError as error:
            raise QuantcheckError(f"Bad engine flags: {str(error).lower()}.") from None
        if argv[:2] == ["vllm", "serve"]:
            argv = argv[2:]
        if argv and not argv[0].startswith("-"):
            # The served model's name. QUANT takes its place.
            argv = argv[1:]
        known, rest = _known_flags().parse_known_args([_hyphenated(word) for word in argv])
        return replace(self.changed(vars(known)), extra=(*self.extra, *rest))

    def extra_value(self, wanted: str) -> str | None:
        """The value that `extra` gives a flag, in either `--flag x` or `--flag=x` form."""
        for word, following in zip(self.extra, (*self.extra[1:], None), strict=False):
            name, equals, value = word.partition("=")
            if name == wanted:
                return value if equals else following
        return None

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
        action = "store_true" if option.typed is bool else "store"
        parser.add_argument(*filter(None, (flag(name), option.short)), action=action)
    return parser


def _hyphenated(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len. Dotted keys and values stay as they are."""
    if not word.startswith("--"):
        return word
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word[len(name) :]
