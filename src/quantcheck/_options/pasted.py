"""A pasted `vllm serve` command, spelled out as vLLM's parser would read it."""

import json
import shlex
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from quantcheck._errors import QuantcheckError, explained
from quantcheck._files import MB, read_text, require_shallow
from quantcheck._options.declared import Pasted
from quantcheck._options.vllm_names import known


def words_of(pasted: Pasted) -> list[str]:
    try:
        return shlex.split(pasted.replace("\\\n", " ")) if isinstance(pasted, str) else list(pasted)
    except ValueError as error:
        raise QuantcheckError(f"Bad engine flags: {str(error).lower()}.") from None


def spelled_out(pasted: Pasted) -> list[str]:
    """With no command or model name, each flag by its whole name, and `--config` read."""
    words = words_of(pasted)
    if words[:2] == ["vllm", "serve"]:
        words = words[2:]
    if words and not words[0].startswith("-"):
        # The served model's name. QUANT takes its place.
        words = words[1:]
    if "--config" in words[:-1]:
        at = words.index("--config")
        words = [*_from_file(Path(words[at + 1]).expanduser()), *words[:at], *words[at + 2 :]]
    words = list(map(_whole, words))
    if any(flag_name(word) == "--config" for word in words):
        raise QuantcheckError("Bad engine flags: vLLM reads one `--config FILE`, with no = sign.")
    return words


def flag_name(word: str) -> str:
    """Without its value, or the dotted key that sets a part of it."""
    return word.partition("=")[0].partition(".")[0]


@cache
def every_flag() -> frozenset[str]:
    """Of any release."""
    return frozenset({*known("engine_flags"), *known("server_flags")})


def _whole(word: str) -> str:
    """vLLM takes --max_model_len and --max-model-l for --max-model-len."""
    if not word.startswith("--") or word == "--":
        return word
    rest = word[len(flag_name(word)) :]
    name = flag_name(word).replace("_", "-")
    negation = "--no-" if name.startswith("--no-") else "--"
    start = "--" + name.removeprefix(negation)
    if {name, start} & every_flag():
        return name + rest
    meant = sorted(negation + it[2:] for it in every_flag() if it.startswith(start))
    if len(meant) > 1:
        raise QuantcheckError(f"Bad engine flags: {name} could be {' or '.join(meant[:6])}.")
    return (meant[0] if meant else name) + rest


def _from_file(path: Path) -> Iterator[str]:
    import yaml

    if path.suffix not in (".yaml", ".yml"):
        raise QuantcheckError(f"--config {path}: vLLM reads only a .yaml or .yml file.")
    text = read_text(path, MB)
    with explained(f"{path} is not YAML"):
        settings = yaml.safe_load(text)
    if not isinstance(settings, dict):
        raise QuantcheckError(f"{path} holds no flags. Write lines such as `dtype: bfloat16`.")
    require_shallow(settings, str(path))
    for key, value in settings.items():
        if isinstance(value, bool):
            name = f"--{key}".replace("_", "-")
            if value or (name in every_flag() and name not in known("flags_with_no_opposite")):
                yield name if value else f"--no-{key}"
        elif isinstance(value, list):
            yield from (f"--{key}", *map(str, value)) if value else ()
        elif value is not None:
            yield f"--{key}"
            yield json.dumps(value, default=str) if isinstance(value, dict) else str(value)
