"""A reply's logprobs, in each of the layouts that servers use. What is malformed is absent."""

import math
from typing import Any, NamedTuple, TypeVar

import msgspec

# An id where the server says it, and else the token's text.
Token = int | str
_Value = TypeVar("_Value")
# OpenAI and vLLM write -9999 for a token that has no chance, or none that they know.
_NO_CHANCE = -9000.0
_AS_ID = "token_id:"


class Step(NamedTuple):
    """One position: the token that is there, and the logprobs that the server gives for it."""

    token: Token
    top: dict[Token, float]


class _Entry(msgspec.Struct):
    token: str = ""
    logprob: float | None = None
    # llama-server's.
    id: int | None = None
    top_logprobs: "list[_Entry] | None" = None


class _Logprobs(msgspec.Struct):
    content: list[_Entry] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] | None = None


def well_formed(value: Any, kind: type[_Value]) -> _Value | None:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError):
        return None


def read_steps(logprobs: Any) -> list[Step]:
    """From a choice's `logprobs`: a list of entries, as chat has it, or the older columns."""
    if (it := well_formed(logprobs, _Logprobs)) is None:
        return []
    if it.content:
        return [
            _step(_key(own), {_key(one): one.logprob for one in (own, *(own.top_logprobs or ()))})
            for own in it.content
        ]
    columns = zip(it.tokens, it.token_logprobs, it.top_logprobs or (), strict=False)
    return [
        _step(_token(own), {_token(key): it for key, it in (top | {own: value}).items()})
        if top
        else Step(_token(own), {})
        for own, value, top in columns
    ]


def read_prompt_steps(prompt_logprobs: Any, token_ids: list[int]) -> list[Step]:
    """From vLLM's `prompt_logprobs`, whose keys are ids."""
    rows = well_formed(prompt_logprobs, list[dict[str, _Entry] | None]) or []
    return [
        _step(token, {_token(_AS_ID + key): it.logprob for key, it in (row or {}).items()})
        for token, row in zip(token_ids, rows, strict=False)
    ]


def _step(token: Token, top: dict[Token, float | None]) -> Step:
    values = {key: math.nan if it is None or it > 1 else it for key, it in top.items()}
    return Step(token, {key: min(it, 0.0) for key, it in values.items() if not it < _NO_CHANCE})


def _key(entry: _Entry) -> Token:
    return _token(entry.token) if entry.id is None else entry.id


def _token(text: str) -> Token:
    digits = text.removeprefix(_AS_ID)
    is_id = digits != text and digits.isascii() and digits.isdigit() and len(digits) < 10
    return int(digits) if is_id else text
