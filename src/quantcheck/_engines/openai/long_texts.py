"""The longest text that a server takes, found by halving where it does not give its context."""

import re
from collections.abc import Awaitable, Callable

from quantcheck._engines.openai.client import Server
from quantcheck._engines.openai.http import RefusedError, ServerFailedError
from quantcheck._engines.openai.replies import Reply

# A word of `long_document` is under two tokens.
WORDS_PER_TOKEN = 0.55
_FEWEST_WORDS = 20
_TOO_LONG = re.compile(r"context|too (long|large)|length", re.IGNORECASE)


def as_long_as_fits(
    server: Server, tokens: int, room: int, send: Callable[[int], Awaitable[Reply]]
) -> tuple[int, Reply] | None:
    """Send a text of about `tokens`, or as much as leaves `room` in the server's context.

    `send` takes a number of words. Returns that and the reply, or None if no text was answered.
    """
    words = int(WORDS_PER_TOKEN * min(tokens, (server.context or tokens + room) - room))
    while words >= _FEWEST_WORDS and not server.is_down:
        if reply := server.one(unless_too_long, send(words)):
            return words, reply
        words //= 2
    return None


async def unless_too_long(request: Awaitable[Reply]) -> Reply | None:
    """A request's reply, or None if the server has no room for it."""
    try:
        return await request
    except (RefusedError, ServerFailedError) as error:
        if isinstance(error, RefusedError) or _TOO_LONG.search(str(error)):
            return None
        raise
