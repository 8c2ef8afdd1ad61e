"""Reading an answer as a server's parsers would: does its thinking close, do its calls parse?"""

import ast
import json
import re
import warnings
from typing import Any, Literal, NamedTuple

from quantcheck._prompts import markers

# `cut` is still open at the token limit, so it may or may not have ended well.
State = Literal["absent", "valid", "broken", "cut"]

_NAME = r"[\w.:-]++"
_OPENERS = re.compile(f"({'|'.join(map(re.escape, markers.CALLS))})")
# Mistral's, DeepSeek's and Kimi's layouts. DeepSeek V3 also has a type and a code fence.
_NAME_THEN_JSON = re.compile(
    rf"(?P<first>{_NAME})\s*(?:\[ARGS\]|{'|'.join(map(re.escape, markers.ARGUMENTS))})?"
    rf"(?:(?P<second>{_NAME})\s*```json)?\s*(?=\{{)"
)
# Qwen3-Coder's layout, and GLM's.
_XML = re.compile(
    rf"<function=({_NAME})>(?>\s*<parameter={_NAME}>.*?</parameter>)*\s*</function>"
    rf"|({_NAME})(?>\s*<arg_key>.*?</arg_key>\s*<arg_value>.*?</arg_value>)*",
    re.DOTALL,
)
_XML_PAIR = re.compile(
    rf"<parameter=({_NAME})>(.*?)</parameter>"
    r"|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    re.DOTALL,
)
_BARE_JSON = re.compile(r'\[?\s*\{\s*"(name|type"\s*:\s*"function)"')


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    # Every value is text, which a server converts by the schema.
    is_text: bool = False


def thinking_state(text: str, stopped: bool) -> State:
    """Whether an answer's thinking block closes. `stopped` is False at the token limit."""
    if any(closer in text for closer in markers.THINKING.values()):
        return "valid"
    if not text.lstrip().startswith(tuple(markers.THINKING)):
        return "absent"
    return "broken" if stopped else "cut"


def after_thinking(text: str, stopped: bool) -> str:
    """What follows an answer's thinking block. Nothing does if it never closes."""
    if thinking_state(text, stopped) in ("broken", "cut"):
        return ""
    for end_of_thinking in markers.THINKING.values():
        text = text.rpartition(end_of_thinking)[2]
    return text


def tool_call_state(text: str, stopped: bool, tools: list[dict[str, Any]]) -> State:
    """The state of an answer's tool calls as a whole: one broken call breaks it."""
    return read_calls(text, stopped, tools)[0]


def read_calls(text: str, stopped: bool, tools: list[dict[str, Any]]) -> tuple[State, list[Call]]:
    """The state of an answer's tool calls, and the calls that parsed before any broken one."""
    text = after_thinking(text, stopped)
    _, *marked = _OPENERS.split(text)
    begun = [
        (markers.CALLS[opener], rest)
        for opener, rest in zip(marked[::2], marked[1::2], strict=True)
    ]
    if not begun and _is_bare_call(text.strip(), tools):
        begun = [(None, text)]
    calls: list[Call] = []
    for number, (closer, rest) in enumerate(begun, start=1):
        body, closed, _ = rest.partition(closer) if closer else (rest, "", "")
        parsed = _parsed(body.strip(), is_delimited=bool(closer)) if closed or not closer else []
        if not parsed:
            return "broken" if closed or stopped or number < len(begun) else "cut", calls
        calls += parsed
    return "valid" if calls else "absent", calls


def _is_bare_call(text: str, tools: list[dict[str, Any]]) -> bool:
    """Whether a text is a tool call with no marker, as Llama writes. Tools must be on offer."""
    pythonic = tuple(f"[{tool['function']['name']}(" for tool in tools)
    return bool(tools) and (bool(_BARE_JSON.match(text)) or text.startswith(pythonic))


def _parsed(body: str, *, is_delimited: bool) -> list[Call]:
    """The calls in the text after one marker. Empty if it does not parse."""
    if named := _NAME_THEN_JSON.match(body):
        value, rest = _leading_json(body[named.end() :])
        is_whole = value is not None and not (is_delimited and rest.strip("` \n"))
        # Kimi's id for a call is `functions.NAME:NUMBER`.
        name = re.sub(r"^functions\.|:\d+$", "", named["second"] or named["first"])
        return [Call(name, value)] if is_whole else []
    value, rest = _leading_json(body)
    if value is None and is_delimited and (marked := _XML.fullmatch(body)):
        pairs = (
            ("".join(groups[::2]), "".join(groups[1::2])) for groups in _XML_PAIR.findall(body)
        )
        arguments = {key.strip(): text.strip() for key, text in pairs}
        return [Call(marked[1] or marked[2], arguments, is_text=True)]
    if value is None:
        return _pythonic(body)
    calls = list(map(_json_call, value if isinstance(value, list) else [value]))
    return list(filter(None, calls)) if all(calls) and not (is_delimited and rest.strip()) else []


def _leading_json(text: str) -> tuple[Any, str]:
    """The JSON value that a text starts with, or None, and the rest of the text."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


def _json_call(call: Any) -> Call | None:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _leading_json(arguments)[0]
    return Call(call["name"], arguments) if isinstance(arguments, dict) else None


def _pythonic(body: str) -> list[Call]:
    """The calls in `[weather(city="Oslo")]`, which is parsed and never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(body, mode="eval").body
        nodes = tree.elts if isinstance(tree, ast.List) else [tree]
        calls = [
            Call(
                ast.unparse(node.func),
                {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords},
            )
            for node in nodes
            if isinstance(node, ast.Call)
        ]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return calls if len(calls) == len(nodes) else []


def _literal(node: ast.expr) -> Any:
    """An argument's value: a Python literal, JSON such as `true`, or else its text."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        value, rest = _leading_json(ast.unparse(node))
        return ast.unparse(node) if rest else value
