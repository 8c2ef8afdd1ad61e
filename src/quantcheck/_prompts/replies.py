"""Reading an answer as a server's parsers would: does its thinking close, do its calls parse?"""

import ast
import json
import re
import warnings
from typing import Any, Literal

from quantcheck._prompts import markers

# `cut` is still open at the token limit, so it may or may not have ended well.
State = Literal["absent", "sound", "broken", "cut"]

_NAME = r"[\w.:-]++"
_OPENERS = re.compile(f"({'|'.join(map(re.escape, markers.CALLS))})")
# Mistral's, DeepSeek's and Kimi's layouts. DeepSeek V3 also has a type and a code fence.
_NAME_THEN_JSON = re.compile(
    rf"{_NAME}\s*(?:\[ARGS\]|{'|'.join(map(re.escape, markers.ARGUMENTS))})?"
    rf"(?:{_NAME}\s*```json)?\s*(?=\{{)"
)
# Qwen3-Coder's layout, and GLM's.
_XML = re.compile(
    rf"<function={_NAME}>(?>\s*<parameter={_NAME}>.*?</parameter>)*\s*</function>"
    rf"|{_NAME}(?>\s*<arg_key>.*?</arg_key>\s*<arg_value>.*?</arg_value>)*",
    re.DOTALL,
)
_BARE_JSON = re.compile(r'\[?\s*\{\s*"(name|type"\s*:\s*"function)"')


def thinking_state(text: str, stopped: bool) -> State:
    if any(closer in text for closer in markers.THINKING.values()):
        return "sound"
    if not text.lstrip().startswith(tuple(markers.THINKING)):
        return "absent"
    return "broken" if stopped else "cut"


def tool_call_state(text: str, stopped: bool, tools: list[dict[str, Any]]) -> State:
    """Of the answer as a whole: one broken call breaks it."""
    if thinking_state(text, stopped) in ("broken", "cut"):
        return "absent"
    for end_of_thinking in markers.THINKING.values():
        text = text.rpartition(end_of_thinking)[2]
    _, *marked = _OPENERS.split(text)
    calls = [
        (markers.CALLS[opener], rest)
        for opener, rest in zip(marked[::2], marked[1::2], strict=True)
    ]
    if not calls and _is_bare_call(text.strip(), tools):
        calls = [(None, text)]
    for number, (closer, rest) in enumerate(calls, start=1):
        body, closed, _ = rest.partition(closer) if closer else (rest, "", "")
        if (closed or not closer) and _parses(body.strip(), is_delimited=bool(closer)):
            continue
        return "broken" if closed or stopped or number < len(calls) else "cut"
    return "sound" if calls else "absent"


def _is_bare_call(text: str, tools: list[dict[str, Any]]) -> bool:
    """Llama marks no call, so JSON is taken for one only where tools were offered."""
    pythonic = tuple(f"[{tool['function']['name']}(" for tool in tools)
    return bool(tools) and (bool(_BARE_JSON.match(text)) or text.startswith(pythonic))


def _parses(body: str, *, is_delimited: bool) -> bool:
    if named := _NAME_THEN_JSON.match(body):
        value, rest = _leading_json(body[named.end() :])
        return value is not None and not (is_delimited and rest.strip("` \n"))
    value, rest = _leading_json(body)
    if value is None:
        return bool(is_delimited and _XML.fullmatch(body)) or _is_pythonic(body)
    calls = value if isinstance(value, list) else [value]
    return bool(calls) and all(map(_is_call, calls)) and not (is_delimited and rest.strip())


def _leading_json(text: str) -> tuple[Any, str]:
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


def _is_call(call: Any) -> bool:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return False
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _leading_json(arguments)[0]
    return isinstance(arguments, dict)


def _is_pythonic(body: str) -> bool:
    """`[weather(city="Oslo")]`. It is parsed, and never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(body, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    calls = tree.elts if isinstance(tree, ast.List) else [tree]
    return bool(calls) and all(isinstance(call, ast.Call) for call in calls)
