"""Requests to a server: each bounded in time and size, and tried again while the server is busy."""

import os
from dataclasses import dataclass
from typing import Any

import anyio
import httpx

from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._files import MB, parse_json

# Not OPENAI_API_KEY: that one is for another service, and must not be sent to any URL given here.
_KEY_VARIABLES = ("QUANTCHECK_API_KEY", "VLLM_API_KEY")
_CONNECT_SECONDS = 10
_BUSY = (429, 502, 503, 504)
# Seconds before each new try, unless the server says how long.
_WAITS, _LONGEST_WAIT = (0.25, 0.5, 1, 2, 4, 8), 60
_LARGEST_REPLY = 32 * MB


class ServerFailedError(Exception):
    """The server took a request and could not answer it."""


class RefusedError(QuantcheckError):
    """The server found the request wrong, or has no such route."""


@dataclass(frozen=True, slots=True)
class _Reply:
    status: int
    text: str
    retry_after: str


class Connection:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            parsed = httpx.URL(url)
        except (httpx.InvalidURL, UnicodeError):
            raise QuantcheckError("The server's URL is not valid.") from None
        if parsed.userinfo or parsed.query:
            raise QuantcheckError("Give the URL without a key in it, and set QUANTCHECK_API_KEY.")
        path = parsed.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url, self._timeout = str(parsed.copy_with(path=path or "/v1")), timeout
        self._key = next(filter(None, map(os.environ.get, _KEY_VARIABLES)), "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise QuantcheckError("The API key in the environment is not plain ASCII.")
        self.sent = 0
        self._trust = httpx.create_ssl_context()

    async def request(
        self, path: str, body: dict[str, Any] | None = None, at_root: bool = False
    ) -> Any:
        """Raises UnmeasurableError if the server stays busy or silent."""
        url = (self.url.removesuffix("/v1") if at_root else self.url) + path
        try:
            with anyio.fail_after(self._timeout):
                reply = await self._exchange(url, body)
                for wait in _WAITS:
                    if reply.status in _BUSY:
                        asked = reply.retry_after
                        is_seconds = asked.isascii() and asked.isdigit()
                        await anyio.sleep(min(float(asked) if is_seconds else wait, _LONGEST_WAIT))
                        reply = await self._exchange(url, body)
        except TimeoutError:
            raise UnmeasurableError(
                f"{self.url} gave no answer in {self._timeout:g} seconds"
            ) from None
        said = f"HTTP {reply.status}: {self.clean(reply.text)[:300]}"
        # A proxy may keep all but the API's own routes to itself.
        if reply.status in (401, 403) and not at_root:
            raise QuantcheckError(
                f"{self.url} refused the key. Set QUANTCHECK_API_KEY to the right one."
            )
        if reply.status in _BUSY:
            raise UnmeasurableError(
                f"{self.url} is not ready after {len(_WAITS) + 1} tries ({said})"
            )
        if reply.status >= 500:
            raise ServerFailedError(said)
        if reply.status >= 300:
            raise RefusedError(f"{url} answered {said}")
        try:
            return parse_json(reply.text)
        except ValueError:
            raise RefusedError(f"{url} did not answer with JSON.") from None

    def clean(self, text: str) -> str:
        """A server's words, without the key or the lone surrogates that JSON can carry."""
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text.replace(self._key, "***") if self._key else text

    async def _exchange(self, url: str, body: dict[str, Any] | None) -> _Reply:
        self.sent += 1
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout, data = httpx.Timeout(None, connect=_CONNECT_SECONDS), bytearray()
        try:
            async with (
                httpx.AsyncClient(verify=self._trust, timeout=timeout, headers=headers) as client,
                client.stream("POST" if body else "GET", url, json=body) as reply,
            ):
                async for chunk in reply.aiter_bytes():
                    data += chunk
                    if len(data) > _LARGEST_REPLY:
                        raise ServerFailedError(f"its reply is over {_LARGEST_REPLY // MB} MB")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
            raise QuantcheckError(f"Can't reach {self.url}: {self.clean(str(error))}.") from None
        except httpx.HTTPError as error:
            raise ServerFailedError(
                f"it dropped the connection ({self.clean(str(error))})"
            ) from None
        text = data.decode(errors="replace")
        return _Reply(reply.status_code, text, reply.headers.get("retry-after", ""))
