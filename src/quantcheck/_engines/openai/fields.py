"""The optional fields of a request, and which of them one route of a server takes."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from quantcheck._engines.openai.http import (
    NotFiniteError,
    RefusedError,
    ServerFailedError,
    unless_it_died,
)
from quantcheck._engines.openai.replies import Reply

Body = dict[str, Any]
_Send = Callable[[Body], Awaitable[Reply]]
_LIMIT, _NEWER_LIMIT = "max_tokens", "max_completion_tokens"
_NO_SUCH_ROUTE = (404, 405)


class OptionalFields:
    """The fields that one route refuses. They are found by trial, since few errors name them."""

    def __init__(self) -> None:
        self.refused: set[str] = set()
        self._accepted: set[str] = set()
        self._wants_newer_limit = False

    def as_sent(self, required: Body, optional: Body) -> Body:
        """A request's body, with what is known of the route."""
        return _with_limit(self._taken(required, optional), is_newer=self._wants_newer_limit)

    async def send(self, send: _Send, required: Body, optional: Body, *, is_probe: bool) -> Reply:
        """Send all that the server takes. In a probe, a 500 may be a refusal too."""
        body = self._taken(required, optional)
        failures = (RefusedError, ServerFailedError) if is_probe else (RefusedError,)
        try:
            reply = await send(_with_limit(body, is_newer=self._wants_newer_limit))
        except NotFiniteError:
            raise
        except failures as error:
            suspects = self._suspects([name for name in body if name in (_LIMIT, *optional)], error)
            with unless_it_died(error):
                if suspects and (found := await self._search(send, body, suspects, failures)):
                    return found
            raise
        self._accepted |= body.keys()
        return reply

    def _taken(self, required: Body, optional: Body) -> Body:
        """The fields to send. An optional one that is None is left out."""
        given = (name for name in optional if optional[name] is not None)
        return required | {name: optional[name] for name in given if name not in self.refused}

    def _suspects(self, names: list[str], error: Exception) -> list[str]:
        """The fields that the server has not taken before, or that its error names."""
        error_body = ""
        if isinstance(error, RefusedError):
            if error.status < 400 or error.status in _NO_SUCH_ROUTE:
                return []
            error_body = error.body
        return [name for name in names if name not in self._accepted or name in error_body]

    async def _search(
        self, send: _Send, body: Body, suspects: list[str], failures: tuple[type[Exception], ...]
    ) -> Reply | None:
        """Leave every suspect out, and then put them back one at a time."""

        async def attempt(fields: Body, is_newer: bool) -> Reply | None:
            with suppress(*failures):
                return await send(_with_limit(fields, is_newer=is_newer))
            return None

        left_out = [name for name in suspects if name != _LIMIT]
        kept = {name: value for name, value in body.items() if name not in left_out}
        is_newer = self._wants_newer_limit
        reply = await attempt(kept, is_newer) if left_out else None
        if reply is None and _LIMIT in suspects and not is_newer:
            reply = await attempt(kept, is_newer := True)
        if reply is None:
            return None
        self._wants_newer_limit = is_newer
        for name in left_out:
            if fuller := await attempt(kept | {name: body[name]}, is_newer):
                reply, kept[name] = fuller, body[name]
            else:
                self.refused.add(name)
        self._accepted |= kept.keys()
        return reply


def _with_limit(body: Body, *, is_newer: bool) -> Body:
    """The body with its token limit under OpenAI's older name or its newer one."""
    return {_NEWER_LIMIT if is_newer and name == _LIMIT else name: body[name] for name in body}
