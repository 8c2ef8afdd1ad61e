"""A reply's logprobs, in each of the layouts that servers use. What is malformed is absent."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

# An id where the server says it, else the token's exact bytes, and else its text.
Token = int | bytes | str
_Value = TypeVar("_Value")
# OpenAI and vLLM write -9999 for a token that has no probability, or none that they know.
_NO_PROBABILITY = -9000.0
# No distribution has more mass than the first, or in any vocabulary a peak below the second.
_MOST_MASS, _LOWEST_PEAK = 1.1, -15.0
_AS_ID = "token_id:"
_REPLACEMENT = "\ufffd".encode()


class Step(NamedTuple):
    """One position: the token that is there, and the logprobs that the server gives for it."""

    token: Token
    # That token's. None if the server does not know it.
    logprob: float | None
    # The top logprobs, and that token's. Where tokens have the same text, the likeliest's.
    top: dict[Token, float]
    # How many the server listed, with those that have no probability.
    listed: int = 0
    # The server gave logits, so only the differences are exact.
    is_from_logits: bool = False
    # The server's own spelling of `token`, where an id has taken its place.
    spelling: Token | None = None

    def identified(self, token_id: int) -> "Step":
        """The same step, with the id of its own token known."""
        top, own = dict(self.top), self.logprob
        if own is not None:
            # A likelier token that is spelled alike keeps its place.
            if not top.get(self.token, own) > own:
                top.pop(self.token, None)
            top[token_id] = own
        return self._replace(token=token_id, top=top, spelling=self.token)


class _Entry(msgspec.Struct):
    token: str | None = None
    logprob: float | msgspec.UnsetType | None = msgspec.UNSET
    # llama-server's.
    id: int | None = None
    raw: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = msgspec.field(
        default=None, name="bytes"
    )
    top_logprobs: "list[_Entry] | None" = None

    @property
    def value(self) -> float | None:
        return -math.inf if self.logprob is msgspec.UNSET else self.logprob


class _Logprobs(msgspec.Struct):
    content: list[_Entry] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


def well_formed(value: Any, kind: type[_Value]) -> _Value | None:
    """The JSON value as this type, or None if it is not one."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError):
        return None


def read_steps(logprobs: Any, *, are_logits: bool = False) -> list[Step]:
    """Read a choice's `logprobs`: a list of entries, as chat has it, or the older columns."""
    if (given := well_formed(logprobs, _Logprobs)) is None:
        return []
    if given.content:
        steps = [
            _step(_key(own), own.value, [(_key(one), one.value) for one in own.top_logprobs or ()])
            for own in given.content
        ]
    else:
        values = given.token_logprobs or []
        tokens, tops = given.tokens or [""] * len(values), given.top_logprobs or [{}] * len(values)
        steps = [
            _step(_token(own), value, [(_token(key), top[key]) for key in top] if top else [])
            for own, value, top in zip(tokens, values, tops, strict=False)
        ]
    return _as_logprobs(steps, are_logits)


def read_prompt_steps(prompt_logprobs: Any, token_ids: list[int]) -> list[Step]:
    """Read vLLM's `prompt_logprobs`, whose keys are ids."""
    rows, steps = well_formed(prompt_logprobs, list[dict[str, _Entry] | None]) or [], []
    for token, row in zip(token_ids, rows, strict=False):
        top = {_token(_AS_ID + key): entry.value for key, entry in (row or {}).items()}
        steps.append(_step(token, top.get(token, -math.inf), list(top.items())))
    return _as_logprobs(steps, are_logits=False)


def _step(token: Token, own: float | None, listed: list[tuple[Token, float | None]]) -> Step:
    """One position's Step. JSON's null is NaN for its own token, and may be -inf for another."""
    is_broken = own is None or math.isnan(own) or own == math.inf
    if is_broken or any(value is not None and not value < math.inf for _, value in listed):
        return Step(token, math.nan, dict.fromkeys([token, *dict(listed)], math.nan), len(listed))
    top: dict[Token, float] = {}
    for key, value in (*listed, (token, own)):
        if value is not None and value > top.get(key, _NO_PROBABILITY):
            top[key] = value
    return Step(token, own if own is not None and own > _NO_PROBABILITY else None, top, len(listed))


def _as_logprobs(steps: list[Step], are_logits: bool) -> list[Step]:
    """Normalize the steps if they hold logits, which one position is enough to show."""
    are_logits = are_logits or any(map(_holds_logits, steps))
    return [_normalized(step) if are_logits else _shifted(step, 0.0) for step in steps]


def _holds_logits(step: Step) -> bool:
    if not step.top:
        return False
    is_too_low = len(step.top) > 1 and max(step.top.values()) < _LOWEST_PEAK
    return is_too_low or _log_sum(step.top.values()) > math.log(_MOST_MASS)


def _normalized(step: Step) -> Step:
    """Turn a step's top logits into logprobs.

    The unlisted tokens are taken to hold as much as the listed would, were each the least.
    """
    if not step.top or math.isnan(step.logprob or 0):
        return step
    if len(step.top) < 2:
        return step._replace(logprob=None, top={}, is_from_logits=True)
    listed = sorted(step.top.values(), reverse=True)[: max(step.listed, 1)]
    total = _log_sum([*step.top.values(), listed[-1] + math.log(len(listed))])
    return _shifted(step, total)._replace(is_from_logits=True)


def _shifted(step: Step, total: float) -> Step:
    """Subtract `total` from each value, and clamp at 0, which rounding may overstep."""
    top = {token: min(value - total, 0.0) for token, value in step.top.items()}
    own = None if step.logprob is None else min(step.logprob - total, 0.0)
    return step._replace(logprob=own, top=top)


def _log_sum(values: Iterable[float]) -> float:
    peak = max(values := list(values))
    return peak + math.log(sum(math.exp(value - peak) for value in values))


def _key(entry: _Entry) -> Token:
    """An entry's token. Its `bytes` are exact unless they repeat the text or are lossy."""
    text = entry.token or ""
    token = _token(text) if entry.id is None else entry.id
    raw = bytes(entry.raw or ())
    is_exact = raw and raw != text.encode(errors="replace") and _REPLACEMENT not in raw
    return raw if is_exact and isinstance(token, str) else token


def _token(text: str) -> Token:
    digits = text.removeprefix(_AS_ID)
    is_id = digits != text and digits.isascii() and digits.isdigit() and len(digits) < 10
    return int(digits) if is_id else text
