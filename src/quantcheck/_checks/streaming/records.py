"""The same requests' answers, streamed and not."""

from quantcheck._schema.measurements import Record


class Reading(Record):
    """One answer as a client gets it, less the white space that servers trim in their own ways."""

    text: str
    stopped: bool
    # Its parts in words, such as "reasoning, a call of get_weather".
    parts: str
    # Empty if the server gives none.
    token_ids: list[int] = []


class Trial(Record):
    """The answers to one greedy request."""

    prompt: str
    unstreamed: list[Reading] = []
    streamed: list[Reading] = []


class StreamRecord(Record):
    trials: list[Trial] = []
    # Why the server can't be streamed from, if it can't.
    refusal: str | None = None
