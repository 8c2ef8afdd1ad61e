"""Whether streams differ from unstreamed answers by more than those differ from each other."""

from typing import NamedTuple

from quantcheck import _thresholds as thresholds
from quantcheck._checks.generation.metrics import common_start
from quantcheck._checks.streaming.records import Reading, Trial

_REPLACEMENT, _END = "\ufffd", "\0"
# At the token limit, a stream may still be holding back this much: part of a marker or a character.
_HELD_BACK = 16
_SHOWN = 30


class Difference(NamedTuple):
    description: str
    # Nondeterminism can't account for it. If false, more rounds will tell.
    is_certain: bool


def difference(trial: Trial) -> Difference | None:
    """Return how a trial's streams differ, if they do."""
    for stream in trial.streamed:
        twins = [one for one in trial.unstreamed if one.token_ids == stream.token_ids != []]
        if found := _broken_character(trial.unstreamed, stream) or _departure(twins, stream):
            return Difference(found, is_certain=True)
    departures = [_departure(trial.unstreamed, stream) for stream in trial.streamed]
    if not (departures and all(departures)):
        return None
    return Difference(str(departures[0]), len(departures) >= thresholds.STREAM_ROUNDS)


def is_repeatable(trial: Trial) -> bool:
    return len({(one.text, one.parts) for one in trial.unstreamed}) == 1


def shared_start(unstreamed: list[Reading]) -> str:
    """Return the text that every unstreamed answer starts with."""
    return common_start(
        *(one.text + _END if one.stopped else one.text[:-_HELD_BACK] for one in unstreamed)
    )


def _departure(unstreamed: list[Reading], stream: Reading) -> str | None:
    """Describe where a stream leaves what all of these answers agree on."""
    if all(one.stopped for one in (*unstreamed, stream)):
        parts = {one.parts for one in unstreamed}
        if len(parts) == 1 and stream.parts not in parts:
            return f"the stream has {stream.parts}, and the unstreamed answer {parts.pop()}"
    shared = shared_start(unstreamed)
    if (stream.text + _END).startswith(shared):
        return None
    return _contrasted(stream.text, unstreamed[0].text)


def _broken_character(unstreamed: list[Reading], stream: Reading) -> str | None:
    """Describe a U+FFFD that stands where an unstreamed answer has a whole character."""
    text = stream.text if stream.stopped else stream.text.rstrip(_REPLACEMENT)
    before, found, _ = text.partition(_REPLACEMENT)
    for one in unstreamed if found else ():
        there = one.text[len(before) : len(before) + 1]
        if one.text.startswith(before) and not there.isascii() and _REPLACEMENT not in one.text:
            return f"a character is broken: {_contrasted(stream.text, one.text)}"
    return None


def _contrasted(streamed: str, unstreamed: str) -> str:
    start = max(0, len(common_start(streamed, unstreamed)) - _SHOWN // 2)
    shown = slice(start, start + _SHOWN)
    return f"the stream has {streamed[shown]!r}, and the unstreamed answer {unstreamed[shown]!r}"
