"""The policy file: `quantcheck.toml`, or `[tool.quantcheck]` in `pyproject.toml`."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from quantcheck._errors import QuantcheckError
from quantcheck._files import read_text
from quantcheck._options import FlagKeywords, Gate, context_length, engine_flags, preset_named

FORMAT_VERSION = 1
_OWN_FILE, _SHARED_FILE = "quantcheck.toml", "pyproject.toml"
# `owner/name:subset@revision`, unless it ends as a prompts file does.
_DATASET_ID = re.compile(
    r"(?!.*\.(txt|jsonl?|[ct]sv|parquet)$)(?P<repo>\w[\w.-]*/\w[\w.-]*)([:@]\S+)?", re.IGNORECASE
)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _length(value: Any) -> Any:
    return context_length(value) if isinstance(value, str) else _number(value)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Text = Annotated[str, Field(pattern=r"[^\s\x00]")]
_Word = Annotated[_Text, BeforeValidator(_lower)]
_Engine = Annotated[Literal["auto", "vllm", "transformers"], BeforeValidator(_lower)]
_Count = Annotated[int, Field(gt=0), BeforeValidator(_number)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]


class Policy(BaseModel):
    """Fields are named as the Python keywords, and are None or empty where the file is silent."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: Path | None = None

    preset: _Word | None = None
    prompts: _Text | list[Any] | None = None
    prompts_split: _Text | None = None
    prompts_column: _Text | None = None
    chat_template_kwargs: dict[str, Any] | _Text | None = None
    max_new_tokens: _Count | None = None
    engine: _Engine | None = None

    max_kl: _Amount | None = None
    max_kl_p99: _Amount | None = None
    min_top1: Annotated[_Amount, Field(le=1)] | None = None
    max_perplexity_ratio: Annotated[_Amount, Field(gt=0)] | None = None
    baseline: _Text | None = None
    strict: bool | None = None
    allow: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    vllm_version: _Text | None = None

    engine_args: str | tuple[str, ...] = ()
    ref_args: str | tuple[str, ...] = ()
    dtype: _Word | None = None
    kv_cache_dtype: _Word | None = None
    quantization: _Word | None = None
    tensor_parallel_size: _Count | None = None
    pipeline_parallel_size: _Count | None = None
    enable_expert_parallel: bool | None = None
    max_model_len: Annotated[int | None, BeforeValidator(_length)] = None
    gpu_memory_utilization: _Amount | None = None
    trust_remote_code: bool | None = None


def load_policy(config: str | os.PathLike[str] | None) -> Policy:
    """The policy in this file, else the nearest one from the working folder upwards, else none."""
    path = find_policy(Path.cwd()) if config is None else Path(config).expanduser().absolute()
    if path is None:
        return Policy()
    table = _table(path)
    if table is None:
        raise QuantcheckError(f"{path} has no [tool.quantcheck] table.")
    try:
        return _policy(table, path)
    except QuantcheckError as error:
        raise QuantcheckError(f"{path}: {error}") from None


def find_policy(start: Path) -> Path | None:
    """The nearest policy file in this folder or above it."""
    for folder in (start, *start.parents):
        own, shared = folder / _OWN_FILE, folder / _SHARED_FILE
        is_shared = os.path.isfile(shared) and _table(shared) is not None
        if os.path.lexists(own) and is_shared:
            raise QuantcheckError(f"Both {own} and {shared} hold a policy. Keep one of them.")
        if os.path.lexists(own) or is_shared:
            return shared if is_shared else own
    return None


def require_users_own(
    policy: Path, models: Iterable[str | os.PathLike[str] | None], option: str
) -> None:
    """A policy can waive findings and trust code, so a checkpoint does not get to bring one."""
    named = (os.path.expanduser(it) for it in models if it and "\0" not in os.fspath(it))
    if os.path.realpath(policy.parent) in map(os.path.realpath, named):
        raise QuantcheckError(
            f"{policy} lies inside the checkpoint. If it is yours, name it with {option}."
        )


def _table(path: Path) -> dict[str, Any] | None:
    """None for a pyproject.toml that has nothing for us."""
    text, is_shared = read_text(path), path.name.lower() == _SHARED_FILE
    try:
        document = tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if is_shared and "quantcheck" not in text.lower():
            return None
        raise QuantcheckError(f"{path} is not TOML: {error}.{_toml_advice(text)}") from None
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    if "quantcheck" in tools:
        if not isinstance(tools["quantcheck"], dict):
            raise QuantcheckError(f"{path}: tool.quantcheck must be a table.")
        if stray := [key for key in document if _field(key) in Policy.model_fields]:
            raise QuantcheckError(f"{path}: move {stray[0]} below the [tool.quantcheck] line.")
        return tools["quantcheck"]
    # A budget under a misspelt heading would otherwise hold nothing back.
    headings = [*document, *(f"tool.{name}" for name in tools)]
    if isinstance(document.get("tools"), dict):
        headings += [f"tools.{name}" for name in document["tools"]]
    for heading in headings:
        if difflib.get_close_matches(heading.lower().split(".")[-1], ["quantcheck"], cutoff=0.88):
            raise QuantcheckError(f"{path}: [{heading}] is not read. Write [tool.quantcheck].")
    return None if is_shared else document


def _toml_advice(text: str) -> str:
    causes = {
        "```": "Remove the ``` lines around it.",
        "\xa0": "It holds a no-break space, as text copied from a web page does.",
        "“": "It holds curly quotes: use straight ones.",
        ":\\": "Put a Windows path in 'single quotes'.",
    }
    return next((f" {advice}" for sign, advice in causes.items() if sign in text), "")


def _policy(table: dict[str, Any], path: Path) -> Policy:
    spelled: dict[str, str] = {}
    for key in table:
        if (first := spelled.setdefault(_field(key), key)) != key:
            raise QuantcheckError(f"{first} and {key} are the same key. Keep one of them.")
    values = {name: table[key] for name, key in spelled.items()}
    _require_readable(values.pop("format_version", FORMAT_VERSION))
    known = [name for name in Policy.model_fields if name != "path"]
    if unknown := [name for name in values if name not in known]:
        hint = _suggestion(unknown[0], [*known, "format_version"])
        raise QuantcheckError(f"unknown key {spelled[unknown[0]]}. {hint}")
    try:
        policy = Policy(path=path, **values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        reason = "it is empty" if problem["type"] == "string_pattern_mismatch" else problem["msg"]
        reason = reason.removeprefix("Value error, ")
        raise QuantcheckError(f"{spelled[name]} = {values[name]!r}: {reason}.") from None
    _require_usable(policy)
    return policy.model_copy(update=_paths_beside(policy, path.parent))


def _require_readable(version: Any) -> None:
    if not str(version).removesuffix(".0").isdecimal() or float(version) < 1:
        raise QuantcheckError(f"format_version = {version!r}: write {FORMAT_VERSION}.")
    if float(version) > FORMAT_VERSION:
        raise QuantcheckError(
            f"it has format_version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade quantcheck to use it."
        )


def _require_usable(policy: Policy) -> None:
    """What the options would refuse later, refused here, where the message can name the file."""
    Gate(allow=policy.allow)
    if policy.preset is not None:
        preset_named(policy.preset)
    flags = policy.model_dump(include=set(FlagKeywords.__annotations__), exclude_none=True)
    for words in (policy.engine_args, policy.ref_args):
        engine_flags(**flags).followed_by(words)


def _paths_beside(policy: Policy, folder: Path) -> dict[str, str]:
    paths = {}
    for name in ("prompts", "baseline"):
        if isinstance(value := getattr(policy, name), str):
            dataset = _DATASET_ID.fullmatch(value) if name == "prompts" else None
            if dataset is None or os.path.exists(folder / dataset["repo"]):
                paths[name] = str(folder / os.path.expanduser(value))
    return paths


def _field(key: str) -> str:
    return key.replace("-", "_").lower()


def _suggestion(name: str, known: Iterable[str]) -> str:
    keys = [it.replace("_", "-") for it in known]
    close = difflib.get_close_matches(name.replace("_", "-"), keys, n=1)
    return f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(keys)}."
