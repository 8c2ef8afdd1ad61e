"""The policy file: `quantcheck.toml`, or `[tool.quantcheck]` in `pyproject.toml`."""

import difflib
import os
import re
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._files import DEEPEST, MB, read_text, require_shallow
from quantcheck._options.declared import CompareOptions, PolicyOptions, ReportOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._options.gate import gate_of
from quantcheck._options.masking import MASK, masked_url
from quantcheck._options.option import explicit_options, options_of
from quantcheck._options.presets import preset_named
from quantcheck._options.task_names import is_task_file, task_names
from quantcheck._wording import did_you_mean

FORMAT_VERSION = 1
KEYS = {name: option for name, option in options_of(CompareOptions).items() if option.stored}
_PROMPT_PARTS = ("prompts_split", "prompts_column")
_OWN_FILE, _SHARED_FILE = "quantcheck.toml", "pyproject.toml"
# tomllib's memory grows with the square of a dotted key's length.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{DEEPEST}}}", re.MULTILINE)
# An error quotes a value, or a word of the file, only if it is too plain to be a secret.
_PLAIN_VALUE = re.compile(r"[\w. -]{0,12}")
_PLAIN_WORD = re.compile(
    r"[\w-]{1,12}|-*[a-z]{1,14}\d{0,2}([-_][a-z]{1,14}\d{0,2})*", re.IGNORECASE
)
_CREDENTIAL_FLAG = re.compile(r"(--[\w-]*(?:token|key)[ =])[^\s'\"]+")
_PASTED = ("engine_args", "ref_args")
# `owner/name:subset@revision`, unless it ends as a prompts file does.
_DATASET_ID = re.compile(
    r"(?!.*\.(txt|jsonl?|[ct]sv|parquet)$)(?P<repo>\w[\w.-]*/\w[\w.-]*)([:@]\S+)?", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Policy:
    path: Path | None = None
    # The options that the file sets, by their Python keywords.
    values: dict[str, Any] = field(default_factory=dict, repr=False)
    # Its path as reports give it: as the user named it, or from the working folder.
    name: str | None = field(default=None, compare=False)

    def under(self, options: PolicyOptions) -> dict[str, Any]:
        """The options of one command: the caller's, else the file's. Waivers add up."""
        from_file = {
            name: value for name, value in self.values.items() if name in options_of(type(options))
        }
        from_caller = explicit_options(options, type(options))
        if "prompts" in from_caller:
            # These said which of the policy's own prompts to take.
            from_file = {
                name: value for name, value in from_file.items() if name not in _PROMPT_PARTS
            }
        if isinstance(options, ReportOptions):
            waivers = [options.allow] if isinstance(options.allow, str) else options.allow
            from_caller["allow"] = (*from_file.get("allow", ()), *waivers)
        return from_file | from_caller

    def flags(self) -> EngineFlags:
        return EngineFlags().changed(self.values).followed_by(self.values.get("engine_args", ()))


def load_policy(config: str | os.PathLike[str] | None) -> Policy:
    """Read a policy file. None and /dev/null give the empty policy."""
    if config is None or os.fspath(config) == os.devnull:
        return Policy()
    path = Path(config).expanduser().absolute()
    table = _table(path)
    if table is None:
        raise QuantcheckError(f"{path} has no [tool.quantcheck] table.")
    try:
        return replace(_policy(table, path), name=os.fspath(config))
    except QuantcheckError as error:
        raise QuantcheckError(f"{path}: {_masked(str(error))}") from None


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


def _table(path: Path) -> dict[str, Any] | None:
    """A policy file's table of options. None for a pyproject.toml that has none."""
    text, is_shared = read_text(path, MB), path.name.lower() == _SHARED_FILE
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        if is_shared and "quantcheck" not in text.lower():
            return None
        reason = _masked(str(error))
        if type(error) is RecursionError:
            reason = f"it is nested over {DEEPEST} deep"
        raise QuantcheckError(f"{path} is not TOML: {reason}.{_toml_advice(text)}") from None
    tools = document["tool"] if isinstance(document.get("tool"), dict) else {}
    if "quantcheck" in tools:
        if not isinstance(tools["quantcheck"], dict):
            raise QuantcheckError(f"{path}: tool.quantcheck must be a table.")
        if stray := [key for key in document if _field(key) in KEYS]:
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
    """A sentence on the likely cause of a TOML syntax error, or ""."""
    causes = {
        "```": "Remove the ``` lines around it.",
        "\xa0": "It holds a no-break space, as text copied from a web page does.",
        "“": "It holds curly quotes: use straight ones.",
        ":\\": "Put a Windows path in 'single quotes'.",
    }
    return next((f" {advice}" for sign, advice in causes.items() if sign in text), "")


def _policy(table: dict[str, Any], path: Path) -> Policy:
    spelled: dict[str, str] = {}
    for key, value in table.items():
        require_shallow(value, key)
    for key in table:
        if (first := spelled.setdefault(_field(key), key)) != key:
            raise QuantcheckError(f"{first} and {key} are the same key. Keep one of them.")
    values = {name: table[key] for name, key in spelled.items()}
    _require_readable(values.pop("format_version", FORMAT_VERSION))
    if unknown := [name for name in values if name not in KEYS]:
        keys = [name.replace("_", "-") for name in (*KEYS, "format_version")]
        hint = (
            did_you_mean(unknown[0].replace("_", "-"), keys) or f" The keys are {', '.join(keys)}."
        )
        raise QuantcheckError(f"unknown key {spelled[unknown[0]]}.{hint}")
    values = {
        name: KEYS[name].checked(value, _quoted(spelled[name], value))
        for name, value in values.items()
    }
    if "tasks" in values:
        values["tasks"] = tuple(
            _rebased(name, path.parent) if is_task_file(name) else name
            for name in task_names(values["tasks"])
        )
    policy = Policy(path, values | _rebased_paths(values, path.parent))
    # What the options would refuse later is refused here, where the message can name the file.
    gate_of(values)
    preset_named(values.get("preset", "standard"))
    policy.flags().followed_by(values.get("ref_args", ()))
    return policy


def _masked(message: str) -> str:
    """An error without the secrets that it may quote: one that is mispasted is a key or a value."""
    message = _CREDENTIAL_FLAG.sub(rf"\1{MASK}", masked_url(message))
    return re.sub(
        r"[\w-]+", lambda word: word[0] if _PLAIN_WORD.fullmatch(word[0]) else MASK, message
    )


def _quoted(key: str, value: Any) -> str:
    """A known key for an error, with its value if that is a number or a short word."""
    is_plain = isinstance(value, int | float | str) and _PLAIN_VALUE.fullmatch(str(value))
    return f"{key} = {value!r}" if is_plain and _field(key) not in _PASTED else key


def _require_readable(version: Any) -> None:
    if not str(version).removesuffix(".0").isdecimal() or float(version) < 1:
        raise QuantcheckError(f"{_quoted('format_version', version)}: write {FORMAT_VERSION}.")
    if float(version) > FORMAT_VERSION:
        raise QuantcheckError(
            f"it has format_version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade quantcheck to use it."
        )


def _rebased_paths(values: dict[str, Any], folder: Path) -> dict[str, str]:
    """The policy's `prompts` and `baseline`, where they are paths."""
    paths = {}
    for name in ("prompts", "baseline"):
        value = values.get(name)
        if isinstance(value, str):
            dataset = _DATASET_ID.fullmatch(value) if name == "prompts" else None
            if dataset is None or os.path.exists(folder / dataset["repo"]):
                paths[name] = _rebased(value, folder)
    return paths


def _rebased(path: str, folder: Path) -> str:
    """A policy's relative path, rewritten to start from the working folder.

    It stays relative because reports and recordings repeat it, and are shared.
    """
    if path.startswith("~") or os.path.isabs(path):
        return path
    return os.path.join(os.path.relpath(os.path.realpath(folder)), path).removeprefix(f".{os.sep}")


def _field(key: str) -> str:
    return key.replace("-", "_").lower()
