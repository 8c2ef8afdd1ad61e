"""Requests to a server: each bounded in time and size, and tried again while the server is busy."""

import json
import re
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio
import httpx
from httpx_sse import EventSource

from quantcheck._api_keys import without_key
from quantcheck._engines.openai.keys import is_loopback, key_advice, key_for
from quantcheck._engines.openai.streams import StreamedReply
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._files import MB, parse_json

_CONNECT_SECONDS = 10
# 498 is Groq's "at capacity". Every status above 501 is a gateway's, or says the same.
_BUSY = (408, 409, 425, 429, 498)
_SAYS_BUSY = re.compile(r"overloaded|rate.?limit|too many requests|at capacity", re.IGNORECASE)
# How servers say that a logprob can't go into JSON.
_OUT_OF_RANGE = "out of range float"
_NOT_FINITE = re.compile(r"\b(nan|inf|infinity)\b", re.IGNORECASE)
# Seconds before each new try, unless the server says how long.
_WAITS, _LONGEST_WAIT = (0.25, 0.5, 1, 2, 4, 8), 60
_LARGEST_REPLY = 32 * MB
_LONGEST_QUOTE = 300
# A request for more tokens than this gets as much more time.
_TOKENS_PER_TIMEOUT = 1024


class ServerFailedError(Exception):
    """The server took a request, and itself failed on it."""


class NotFiniteError(ServerFailedError):
    """The server could not put its logprobs into JSON."""


class RefusedError(QuantcheckError):
    """The server found the request wrong, or has no such route."""

    def __init__(self, message: str, status: int = 200, body: str = "") -> None:
        super().__init__(message)
        # The body is unmasked, to be read and never shown.
        self.status, self.body = status, body


class UnreachableError(QuantcheckError):
    """Nothing listens at the server's address."""


@dataclass(frozen=True, slots=True)
class _Response:
    # None if the connection was dropped.
    status: int | None
    text: str
    retry_after: str = ""
    content: Any = None

    @property
    def is_transient(self) -> bool:
        """Whether this is an error of load or of the network, and says nothing about the model."""
        if self.status == 500:
            # An inference server writes no HTML, so such a page is a gateway's.
            return self.text.lstrip().startswith("<") or bool(_SAYS_BUSY.search(self.text))
        return self.status is None or self.status in _BUSY or self.status > 501


class Connection:
    def __init__(self, url: str, timeout: float) -> None:
        # Before parsing: a password that holds a slash would be read as a port and a path.
        if "@" in url or "?" in url:
            raise QuantcheckError(
                "Give the server's URL without a password or a query, and set QUANTCHECK_API_KEY."
            )
        try:
            parsed = httpx.URL(url.strip())
            self._host = parsed.host
        except (httpx.InvalidURL, UnicodeError):
            raise QuantcheckError("The server's URL is not valid.") from None
        path = parsed.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = str(parsed.copy_with(path=path or "/v1", fragment=None))
        self.key, self.sent, self.has_answered = key_for(self._host), 0, False
        # A proxy has another loopback, and can read a key that is not inside TLS.
        is_exposed = bool(self.key) and parsed.scheme != "https"
        self._uses_proxy = not (is_loopback(self._host) or is_exposed)
        self._timeout, self._ssl_context = timeout, httpx.create_ssl_context()
        self._is_admitted = False

    async def request(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        at_root: bool = False,
        chunks: int | None = None,
    ) -> Any:
        """The reply's JSON. Raises UnmeasurableError if the server stays busy or silent.

        A stream is put together as one reply. It is cancelled after `chunks`, if that is given.
        """
        tokens = (body or {}).get("max_tokens") or (body or {}).get("max_completion_tokens") or 0
        seconds = self._timeout * max(1, tokens / _TOKENS_PER_TIMEOUT)
        url = (self.url.removesuffix("/v1") if at_root else self.url) + path
        try:
            with anyio.fail_after(seconds):
                # What lies outside the API may be no route of a gateway's, however long it waits.
                send = self._exchange if at_root else self._with_retries
                response = await send(url, body, chunks)
        except TimeoutError:
            raise UnmeasurableError(f"{self.url} gave no answer in {seconds:g} seconds") from None
        status, quote = response.status, self.shown(response.text)[:_LONGEST_QUOTE]
        quote = f"HTTP {status}: {quote}" if status else f"the connection was dropped: {quote}"
        if status is None or response.is_transient:
            raise UnmeasurableError(
                f"{self.url} is not ready after {len(_WAITS) + 1} tries ({quote})"
            )
        # A gateway may keep some routes and fields from a key that it has taken.
        if (status == 401 or (status == 403 and not self._is_admitted)) and not at_root:
            raise QuantcheckError(f"{self.url} {key_advice(self._host)}")
        if status >= 400 and body and _says_not_finite(response.text, body):
            raise NotFiniteError(quote)
        if status == 500:
            # A request with no body runs no model.
            raise ServerFailedError(quote) if body else UnmeasurableError(f"{url} answered {quote}")
        if status >= 400:
            raise RefusedError(f"{url} answered {quote}", status, response.text)
        if status >= 300:
            raise RefusedError(f"{url} redirects elsewhere. Give the server's own URL.", status)
        if response.content is None:
            raise RefusedError(f"{url} did not answer with JSON.")
        self._is_admitted |= body is not None
        return response.content

    def shown(self, text: str) -> str:
        """A server's text, made safe to print."""
        return without_key(without_surrogates(text), self.key)

    async def _with_retries(
        self, url: str, body: dict[str, Any] | None, chunks: int | None
    ) -> _Response:
        response = await self._exchange(url, body, chunks)
        for wait in _WAITS:
            if not response.is_transient:
                break
            asked = response.retry_after
            is_seconds = asked.isascii() and asked.isdigit()
            await anyio.sleep(min(float(asked) if is_seconds else wait, _LONGEST_WAIT))
            try:
                response = await self._exchange(url, body, chunks)
            except UnreachableError:
                if response.status is None and self.has_answered:
                    raise ServerFailedError("it died while it held a request") from None
                raise
        return response

    async def _exchange(
        self, url: str, body: dict[str, Any] | None, chunks: int | None
    ) -> _Response:
        """One HTTP request. No redirect is followed, so the key goes to this host alone."""
        self.sent += 1
        client = httpx.AsyncClient(
            verify=self._ssl_context,
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
            trust_env=self._uses_proxy,
        )
        try:
            async with client, client.stream("POST" if body else "GET", url, json=body) as reply:
                is_stream = "text/event-stream" in reply.headers.get("content-type", "")
                text, content = await (_events(reply, chunks) if is_stream else _whole(reply))
        except (
            httpx.ConnectError,
            httpx.ConnectTimeout,
            httpx.ProxyError,
            httpx.UnsupportedProtocol,
        ) as error:
            raise UnreachableError(f"Can't reach {self.url}: {self.shown(str(error))}.") from None
        except httpx.HTTPError as error:
            return _Response(None, str(error))
        self.has_answered = True
        status = _status_within(content) if reply.is_success else None
        retry_after = reply.headers.get("retry-after", "")
        return _Response(status or reply.status_code, text, retry_after, content)


async def _whole(reply: httpx.Response) -> tuple[str, Any]:
    """A reply's text, and its JSON or None."""
    data = bytearray()
    async for chunk in reply.aiter_bytes():
        data += chunk
        _require_bounded(len(data))
    text = data.decode(errors="replace")
    with suppress(ValueError):
        return text, parse_json(text)
    return text, None


async def _events(reply: httpx.Response, chunks: int | None) -> tuple[str, Any]:
    """A stream's last event, which has any error, and the JSON that its chunks add up to."""
    streamed, text, count = StreamedReply(), "", 0
    async with aclosing(EventSource(reply).aiter_sse()) as events:
        async for event in events:
            if event.data.strip() in ("", "[DONE]"):
                continue
            _require_bounded(reply.num_bytes_downloaded)
            text, count = event.data, count + 1
            try:
                streamed.add(chunk := parse_json(text))
            except ValueError:
                return text, {"error": "A chunk of the stream can't be read."}
            if count == chunks or chunk.get("error"):
                break
    return text, streamed.whole


def _require_bounded(size: int) -> None:
    if size > _LARGEST_REPLY:
        raise UnmeasurableError(f"a reply is over {_LARGEST_REPLY // MB} MB")


@contextmanager
def unless_it_died(failure: Exception) -> Iterator[None]:
    """Guard a retry: if the server is gone after its own failure, raise that failure."""
    try:
        yield
    except (UnreachableError, UnmeasurableError):
        if isinstance(failure, ServerFailedError):
            raise failure from None
        raise


def without_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON can carry and no file can hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _status_within(content: Any) -> int | None:
    """The status of an error that a gateway sent as the body of a success."""
    if not (isinstance(content, dict) and content.get("error")) or content.get("choices"):
        return None
    code = content["error"].get("code") if isinstance(content["error"], dict) else None
    return int(str(code)) if re.fullmatch(r"[45][0-9][0-9]", str(code)) else 500


def _says_not_finite(error: str, body: dict[str, Any]) -> bool:
    """Whether an error speaks of NaN or infinity, other than by quoting the request."""
    if _OUT_OF_RANGE in error.lower():
        return True
    return bool(_NOT_FINITE.search(error)) and not _NOT_FINITE.search(json.dumps(body))
