"""What the user asked for: presets, engine flags and the gate."""

import argparse
import difflib
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NoReturn, TypedDict

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from quantcheck._errors import QuantcheckError
from quantcheck._schema.names import CHECKS, CODES

EngineName = Literal["vllm", "transformers"]
SAMPLING_TEMPERATURE = 0.7
_SECRET_FLAGS = ("--api-key", "--hf-token")


class Preset(BaseModel):
    """How much work a run does."""

    model_config = ConfigDict(frozen=True)

    name: str
    max_new_tokens: int
    sampled_answers: int
    longest_prompt: int
    replay_tokens: int
    decode_steps: int
    measures_layer_effects: bool = False


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            name="quick",
            max_new_tokens=40,
            sampled_answers=3,
            longest_prompt=256,
            replay_tokens=320,
            decode_steps=24,
        ),
        Preset(
            name="standard",
            max_new_tokens=128,
            sampled_answers=8,
            longest_prompt=2048,
            replay_tokens=1024,
            decode_steps=96,
        ),
        Preset(
            name="thorough",
            max_new_tokens=256,
            sampled_answers=16,
            longest_prompt=32_000,
            replay_tokens=2048,
            decode_steps=256,
            measures_layer_effects=True,
        ),
    )
}


class FlagKeywords(TypedDict, total=False):
    """The engine flags, as the Python functions take them."""

    dtype: str | None
    kv_cache_dtype: str | None
    quantization: str | None
    tensor_parallel_size: int | None
    pipeline_parallel_size: int | None
    enable_expert_parallel: bool | None
    max_model_len: int | None
    gpu_memory_utilization: float | None
    trust_remote_code: bool | None


class EngineFlags(BaseModel):
    """Flags as `vllm serve` spells them. `extra` holds those that only vLLM's parser knows."""

    model_config = ConfigDict(frozen=True)

    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] | None = None
    kv_cache_dtype: str | None = None
    quantization: str | None = None
    tensor_parallel_size: PositiveInt | None = None
    pipeline_parallel_size: PositiveInt | None = None
    enable_expert_parallel: bool = False
    max_model_len: PositiveInt | None = None
    gpu_memory_utilization: float | None = None
    trust_remote_code: bool = False
    extra: tuple[str, ...] = ()

    def argv(self) -> list[str]:
        """The flags as a command line."""
        words = []
        for name, value in self.model_dump(exclude={"extra"}, exclude_defaults=True).items():
            words += [_flag(name)] if value is True else [_flag(name), str(value)]
        return [*words, *self.extra]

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
        numeric = {"dtype": "bfloat16", "kv_cache_dtype": None, "quantization": None, "extra": ()}
        return self.model_copy(update=numeric)

    def followed_by(self, argv: str | Sequence[str]) -> "EngineFlags":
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
        return engine_flags(**self.model_dump() | vars(known) | {"extra": (*self.extra, *rest)})

    def extra_value(self, flag: str) -> str | None:
        """The value that `extra` gives a flag, in either `--flag x` or `--flag=x` form."""
        for word, following in zip(self.extra, (*self.extra[1:], None), strict=False):
            name, equals, value = word.partition("=")
            if name == flag:
                return value if equals else following
        return None

    @property
    def ranks(self) -> int:
        return (self.tensor_parallel_size or 1) * (self.pipeline_parallel_size or 1)


def engine_flags(**values: Any) -> EngineFlags:
    """Build flags, turning a bad value into an error that names the flag."""
    if unknown := set(values) - set(EngineFlags.model_fields):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    try:
        flags = EngineFlags(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = _flag(str(problem["loc"][0]))
        raise QuantcheckError(f"{flag} {problem['input']}: {problem['msg']}.") from None
    share = flags.gpu_memory_utilization
    if share is not None and not 0 < share <= 1:
        raise QuantcheckError(f"--gpu-memory-utilization must be above 0 and at most 1: {share}.")
    return flags


@dataclass(frozen=True, slots=True)
class Gate:
    """The user's say in the verdict."""

    max_kl: float | None = None
    max_kl_p99: float | None = None
    min_top1: float | None = None
    max_perplexity_ratio: float | None = None
    strict: bool = False
    allow: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for budget in ("max_kl", "max_kl_p99", "min_top1", "max_perplexity_ratio"):
            if (value := getattr(self, budget)) is not None and not (
                isinstance(value, Real) and math.isfinite(value) and float(value) >= 0
            ):
                raise QuantcheckError(f"{_flag(budget)} must be a number, 0 or more: {value!r}.")
        if (self.min_top1 or 0) > 1:
            raise QuantcheckError(f"--min-top1 is a share, at most 1: {self.min_top1}.")
        for name in (waiver.partition(":")[0] for waiver in self.allow):
            if name not in (*CODES, *CHECKS):
                close = difflib.get_close_matches(name, (*CODES, *CHECKS), n=1)
                hint = f" Did you mean {close[0]}?" if close else ""
                raise QuantcheckError(f"--allow {name}: no finding or check has that name.{hint}")


def preset_named(name: str, max_new_tokens: int | None = None) -> Preset:
    if name not in PRESETS:
        raise QuantcheckError(f"Unknown preset {name!r}: choose {', '.join(PRESETS)}.")
    preset = PRESETS[name]
    if max_new_tokens is None:
        return preset
    if max_new_tokens < 1:
        raise QuantcheckError(f"--max-new-tokens must be 1 or more: {max_new_tokens}.")
    steps = min(preset.decode_steps, max_new_tokens)
    return preset.model_copy(update={"max_new_tokens": max_new_tokens, "decode_steps": steps})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QuantcheckError(f"Bad engine flags: {message}.")


def _known_flags() -> argparse.ArgumentParser:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--dtype")
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--tensor-parallel-size", "-tp")
    parser.add_argument("--pipeline-parallel-size", "-pp")
    parser.add_argument("--enable-expert-parallel", "-ep", action="store_true")
    parser.add_argument("--max-model-len", type=context_length)
    parser.add_argument("--gpu-memory-utilization")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser


def context_length(text: str) -> int | None:
    """A length as vLLM reads it: 32k is 32,000, 32K is 32,768, and auto or -1 is left to us."""
    if text in ("auto", "-1"):
        return None
    unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}.get(text[-1:])
    try:
        return int(float(text[:-1]) * unit) if unit else int(text)
    except (ValueError, OverflowError):
        raise QuantcheckError(f"--max-model-len {text}: not a length.") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _hyphenated(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len. Dotted keys and values stay as they are."""
    if not word.startswith("--"):
        return word
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word[len(name) :]
