"""The engine flags and variables that can make vLLM run code that is not its own."""

import re
from collections.abc import Iterator
from typing import Any

from quantcheck._files import json_or_text, require_shallow
from quantcheck._options.arguments import Argument, arguments_of
from quantcheck._options.flags import EngineFlags
from quantcheck._options.masking import is_harmless_variable

# In a flag, a JSON key or a variable. Python's logging config imports what it names, and the
# compiler's cache holds pickles.
_CODE_NAME = re.compile(
    r"trust.*code|insecure|plugin|middleware|logits.processors$|[-_]cls$|class.(overrides|name|path)"
    r"|module.(path|name)|auto.map|inductor.(passes|compile)|log(ging)?.config|cache.dir",
    re.IGNORECASE,
)
# `package.Class`, `module:function` or a file of Python. A Hub id has a slash.
_IMPORT_PATH = re.compile(r"[^/]*[.:][^\W\d][^/]*|.*\.(py|so)", re.DOTALL)
# The drafting method that imports its `model`, and the formats that are pickles.
_CODE_CHOICES = ("custom_class", "pt", "npcache")
# These have dots in them, and are never imported.
_DATA_FLAGS = re.compile(
    r"--(api-key|hf-token|host|allowed-.*|.*-addr(ess)?|.*-params|lora-target-modules|ssl-.*)"
)
_CREDENTIALS = ("HF_TOKEN", "VLLM_API_KEY")


def code_to_run(flags: EngineFlags) -> list[str]:
    """The flags and variables that can run code. A variable can, unless known to be harmless."""
    variables = [
        name
        for name, value in flags.environment
        if _CODE_NAME.search(name)
        or not (name in _CREDENTIALS or is_harmless_variable(name, value))
    ]
    arguments = filter(_names_code, arguments_of(flags.argv()))
    return [*variables, *(argument.name for argument in arguments)]


def _names_code(argument: Argument) -> bool:
    """Whether a flag's name, dotted key or values can make vLLM import something."""
    if argument.name.startswith("--no-"):
        return False
    if _CODE_NAME.search(argument.name) or any(map(_CODE_NAME.search, argument.key.split("."))):
        return True
    # vLLM takes a draft model whose name has dots and no slash for a class.
    is_path = argument.kind == "path" and argument.name != "--spec-model"
    if is_path or _DATA_FLAGS.fullmatch(argument.name):
        return False
    return any(any(_code_in(_parsed(text, argument.name))) for text in argument.values)


def _parsed(text: str, flag: str) -> Any:
    value = json_or_text(text)
    require_shallow(value, flag)
    return value


def _code_in(value: Any) -> Iterator[bool]:
    """Tell of each key and string in a JSON value whether it can name code."""
    if isinstance(value, dict):
        yield from (bool(_CODE_NAME.search(key)) for key in value)
        yield from _code_in(list(value.values()))
    elif isinstance(value, list):
        for part in value:
            yield from _code_in(part)
    elif isinstance(value, str):
        yield value in _CODE_CHOICES or bool(_IMPORT_PATH.fullmatch(value))
