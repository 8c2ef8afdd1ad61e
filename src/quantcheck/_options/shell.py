"""A pasted shell command, as the argv that vLLM would get and the variables set for it.

No error quotes a value, which may be a secret.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from quantcheck._errors import QuantcheckError
from quantcheck._files import parse_json
from quantcheck._options.declared import Pasted

# shlex has no variables, and does not tell a quoted `|` or `#` from a bare one.
_TOKEN = re.compile(
    r"""(?P<continuation>\\(?:[ \t]+\#.*|[ \t\r]*)(?:\n|\Z))
    |(?P<space>[ \t\r\n]+)
    |(?P<redirect>(?:(?<!\S)\d|&)?(?:>>?|<)&?[ \t]*(?:'[^']*'|"[^"]*"|[^\s;&|<>])+)
    |(?P<pipe>\|(?!\|)(?:\\\r?\n|[^\n;]|(?<=\|)\n)*)
    |(?P<end>&&|\|\||[;&])
    |'(?P<single>[^']*)'
    |"(?P<double>(?:\\[\s\S]|[^"\\])*+)"
    |\\(?P<escaped>.)
    |(?P<variable>\$(?:\w+|\{[^{}]*\}))
    |(?P<plain>[\w.,:/=@+-]+|[^'"])""",
    re.VERBOSE,
)
_IN_DOUBLE_QUOTES = re.compile(r'\\\r?\n|\\([$`"\\])|(\$(?:\w+|\{[^{}]*\})|\$\(|`)')
_VARIABLE = re.compile(r"\$\{?(?P<name>\w+)(?::?-(?P<default>[^{}$]*))?\}?")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
# Each runs the command that follows it, unchanged. `$` is a prompt.
_WRAPPERS = ("$", "env", "export", "exec", "nohup", "time", "uv", "run")
_LAUNCHER = re.compile(
    r"(\S*/)?(vllm serve|python[\d.]* (-u )?-m vllm\.entrypoints\."
    r"(cli\.main serve|(\w+\.)?(api_server|grpc_server)))"
)
_LONGEST_LAUNCHER = 5
_CONTAINERS = ("docker", "podman", "nerdctl", "apptainer", "singularity", "kubectl")
_SEVERAL_WORDS = re.compile(r"\s*-[\w.-]+\s|.*\bvllm(\s+serve\b|\.entrypoints)", re.DOTALL)
_TYPOGRAPHIC = {"Pd": "dash", "Pi": "quote", "Pf": "quote"}


@dataclass(frozen=True, slots=True, repr=False)
class Command:
    environment: dict[str, str]
    # What follows `vllm serve`.
    argv: list[str]
    # Whether `vllm serve`, or its like, was there.
    has_launcher: bool


def refusal(reason: str) -> QuantcheckError:
    """The error for engine flags that can't be read."""
    return QuantcheckError(f"Bad engine flags: {reason}.")


def command_of(pasted: Pasted) -> Command:
    """Split a pasted command into its variables and the arguments after `vllm serve`."""
    argv, environment, start = split_pasted(pasted), {}, 0
    for word in argv:
        if assignment := _ASSIGNMENT.fullmatch(word):
            environment[assignment[1]] = assignment[2]
        elif word not in _WRAPPERS:
            break
        start += 1
    argv = argv[start:]
    if container := next((arg for arg in argv[:2] if os.path.basename(arg) in _CONTAINERS), None):
        raise refusal(
            f"`{os.path.basename(container)}` would run another vLLM, on other paths. Paste only "
            "what follows the image's name, or run quantcheck in the container"
        )
    for length in range(2, _LONGEST_LAUNCHER + 1):
        if _LAUNCHER.fullmatch(" ".join(argv[:length])):
            return Command(environment, argv[length:], has_launcher=True)
    return Command(environment, argv, has_launcher=False)


def split_pasted(pasted: Pasted) -> list[str]:
    """Split a pasted string, or a list of arguments, into argv.

    A list was split by a shell already, unless one of its items is a quoted command.
    """
    if isinstance(pasted, str):
        argv = _split(pasted)
    else:
        items = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in pasted]
        argv = [part for word in items for part in _parts(word, is_only_item=len(items) == 1)]
    # A backslash that has lost its line break leaves a space before the next flag.
    argv = [word.lstrip(" ") if word.lstrip(" ").startswith("-") else word for word in argv]
    for word in argv:
        _require_plain(word)
    return [word for word in argv if word not in (" ", "\\", "\r")]


def _parts(word: str, *, is_only_item: bool) -> list[str]:
    """One item of a pasted list: split if it is a quoted command, and otherwise kept whole."""
    if _is_verbatim(word):
        return [word]
    is_line = _SEVERAL_WORDS.match(word) or (is_only_item and re.search(r"\s", word))
    return _split(word) if is_line else [word]


def _is_verbatim(word: str) -> bool:
    """Whether a word is JSON or a Jinja template, which may hold anything, even after `--flag=`."""
    value = re.sub(r"^-[\w.-]+=", "", word)
    is_template = re.search(r"\{[{%]", value) and not _SEVERAL_WORDS.match(value.partition("{")[0])
    return _is_json(value) or bool(is_template)


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(parse_json(text), dict | list)
    return False


def _require_plain(word: str) -> None:
    """Refuse the look-alike dashes, quotes and spaces that web pages and editors put in."""
    if "\0" in word:
        raise refusal("they hold a NUL character")
    if word.isascii() or _is_verbatim(word):
        return
    # A dash within a file's name is no flag.
    flag = word.partition("=")[0] if word.startswith("-") else word[:1]
    for character in (character for character in word if not character.isascii()):
        category = "Pd" if character == "\N{MINUS SIGN}" else unicodedata.category(character)
        name = f"U+{ord(character):04X} {unicodedata.name(character, '').lower()}"
        if category in ("Zs", "Zl", "Zp", "Cf"):
            raise refusal(f"they hold a special space ({name}). Type a plain one, or none")
        if (kind := _TYPOGRAPHIC.get(category)) and (kind == "quote" or character in flag):
            plain = "- or --" if kind == "dash" else "' or \""
            raise refusal(f"they hold a typographic {kind} ({name}). Type {plain} in its place")


def _split(line: str) -> list[str]:
    """Split a line into words as a POSIX shell does, with its variables expanded."""
    words: list[str] = []
    # The word being read, which is None between words.
    word: str | None = None
    has_ended = False
    for kind, text in _tokens(line):
        if kind in ("space", "end") and word is not None:
            words.append(word)
            word = None
        if kind == "end":
            # `export NAME=value &&` may come before the command.
            has_ended = not all(arg in _WRAPPERS or _ASSIGNMENT.fullmatch(arg) for arg in words)
        elif kind != "space" and has_ended:
            raise refusal("they hold more than one command. Paste only `vllm serve ...`")
        elif kind == "plain" and text == "~" and word is None:
            word = os.path.expanduser(text)
        elif kind == "variable":
            value = _expanded(text, words)
            parts = [value] if _ASSIGNMENT.match(word or "") else re.split(r"\s+", value)
            parts[0] = (word or "") + parts[0]
            words += filter(None, parts[:-1])
            word = parts[-1] or None
        elif kind == "double":
            word = (word or "") + _unquoted(text, words)
        elif kind != "space":
            word = (word or "") + text
    return words if word is None else [*words, word]


def _tokens(line: str) -> Iterator[tuple[str, str]]:
    """Each token's kind and text, less the comments, redirects and pipes that vLLM never sees."""
    position, is_between_words = 0, True
    while position < len(line):
        if is_between_words and line[position] == "#":
            position += len(line[position:].partition("\n")[0])
            continue
        if (token := _TOKEN.match(line, position)) is None:
            raise refusal("no closing quotation")
        kind, position = str(token.lastgroup), token.end()
        if kind == "plain" and line.startswith(("`", "$("), token.start()):
            raise _runs_a_command()
        if kind == "redirect" and re.search(r"<(?! */dev/null)|> *-\w", token[kind]):
            raise refusal("they hold a <placeholder>, or a redirect that would swallow a word")
        if kind == "pipe" and re.search(r"\bvllm\s+serve\b|\s--?(tp|\w+-\w+-\w+)\b", token[kind]):
            raise refusal("some of them follow a `|`, where vLLM would not get them")
        if kind != "continuation":
            kind = {"redirect": "space", "pipe": "end"}.get(kind, kind)
            is_between_words = kind in ("space", "end")
            yield kind, token[str(token.lastgroup)]


def _unquoted(text: str, earlier: list[str]) -> str:
    """The text between double quotes, with its escapes and variables replaced."""

    def replaced(special: re.Match[str]) -> str:
        if special[2] in ("`", "$("):
            raise _runs_a_command()
        return _expanded(special[2], earlier) if special[2] else special[1] or ""

    return _IN_DOUBLE_QUOTES.sub(replaced, text)


def _expanded(text: str, earlier: list[str]) -> str:
    """The value of `$NAME`, `${NAME}` or `${NAME:-default}`."""
    if (variable := _VARIABLE.fullmatch(text)) is None:
        raise refusal("of the shell's expansions, only $NAME and ${NAME:-default} are read")
    assigned = {found[1]: found[2] for found in map(_ASSIGNMENT.fullmatch, earlier) if found}
    value = (dict(os.environ) | assigned).get(variable["name"]) or variable["default"]
    if value is None:
        raise refusal(f"${variable['name']} is empty or not exported. Export it, or write it out")
    return value


def _runs_a_command() -> QuantcheckError:
    return refusal("quantcheck runs no command in backticks or $(...). Write out its result")
