"""A running OpenAI-compatible server."""

import json
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import httpx

from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._files import parse_json
from quantcheck._options.presets import SAMPLING_TEMPERATURE, Preset
from quantcheck._prompts import markers
from quantcheck._prompts.messages import message_text
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Answer

# Not OPENAI_API_KEY: that one is for another service, and must not be sent to any URL given here.
_KEY_VARIABLES = ("QUANTCHECK_API_KEY", "VLLM_API_KEY")
# Some faults show only when requests are batched.
_AT_ONCE = 7
_CONNECT_SECONDS = 10


class ServerFailedError(Exception):
    """The server took a request and could not answer it."""


class _RefusedError(QuantcheckError):
    """The server found the request wrong."""


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            raise QuantcheckError("The server's URL is not valid.") from None
        if parsed.userinfo or parsed.query:
            raise QuantcheckError("Give the URL without a key in it, and set QUANTCHECK_API_KEY.")
        path = parsed.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = str(parsed.copy_with(path=path or "/v1"))
        self._key = next(filter(None, map(os.environ.get, _KEY_VARIABLES)), "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise QuantcheckError("The API key in the environment is not plain ASCII.")
        self._timeout = httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS))

    def first_model(self) -> str:
        try:
            return str(self._request("GET", "/models")["data"][0]["id"])
        except (KeyError, IndexError, TypeError):
            raise QuantcheckError(f"{self.url} lists no model. Name one with --model.") from None

    def answers(
        self, model: str, prompts: list[Prompt], preset: Preset, on_done: Callable[[float], None]
    ) -> list[Answer]:
        asked = [index for index, prompt in enumerate(prompts) if prompt.messages is not None]
        asked = asked or list(range(len(prompts)))
        plan = [(i, False) for i in asked] + [(i, True) for i in asked[: preset.sampled_answers]]
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            futures = [
                pool.submit(self._answer, model, prompts[i], i, it, preset) for i, it in plan
            ]
            for done, future in enumerate(as_completed(futures), start=1):
                future.result()
                on_done(done / len(futures))
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _answer(
        self, model: str, prompt: Prompt, index: int, sampled: bool, preset: Preset
    ) -> Answer:
        body = {"model": model, "max_tokens": preset.max_new_tokens, "seed": index}
        body["temperature"] = SAMPLING_TEMPERATURE if sampled else 0
        for_template = prompt.model_dump(
            include={"tools", "chat_template_kwargs"}, exclude_none=True
        )
        chat = "/chat/completions", body | {"messages": prompt.messages} | for_template
        text = "\n\n".join(map(message_text, prompt.messages or [])) or prompt.text
        plain = "/completions", body | {"prompt": text or prompt.token_ids}
        try:
            reply = self._complete(*(chat if prompt.messages else plain))
        except _RefusedError as refusal:
            if for_template or "chat template" not in str(refusal):
                raise
            reply = self._complete(*plain)
        try:
            return _read_answer(reply, index, sampled, self._scrub)
        except (KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise QuantcheckError(
                f"{self.url} does not answer as an OpenAI-compatible server."
            ) from None

    def _complete(self, path: str, body: dict[str, Any]) -> Any:
        try:
            return self._request("POST", path, body | {"logprobs": True if "chat" in path else 0})
        except (_RefusedError, ServerFailedError):
            # Some servers have no logprobs, and none can put NaN into JSON.
            return self._request("POST", path, body)

    def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            reply = httpx.request(
                method, self.url + path, json=body, headers=headers, timeout=self._timeout
            )
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
            raise QuantcheckError(f"Can't reach {self.url}: {self._scrub(str(error))}.") from None
        except httpx.TimeoutException:
            raise UnmeasurableError(
                f"{self.url} gave no answer in {self._timeout.read:g} seconds"
            ) from None
        except httpx.HTTPError as error:
            raise ServerFailedError(
                f"it dropped the connection ({self._scrub(str(error))})"
            ) from None
        said = f"HTTP {reply.status_code}: {self._scrub(reply.text)[:300]}"
        if reply.status_code in (401, 403):
            raise QuantcheckError(
                f"{self.url} refused the key. Set QUANTCHECK_API_KEY to the right one."
            )
        if reply.status_code in (429, 502, 503, 504):
            raise UnmeasurableError(f"{self.url} is not ready to answer ({said})")
        if reply.is_server_error:
            raise ServerFailedError(said)
        if not reply.is_success:
            raise _RefusedError(f"{self.url}{path} answered {said}")
        try:
            return parse_json(reply.text)
        except ValueError:
            raise QuantcheckError(f"{self.url}{path} did not answer with JSON.") from None

    def _scrub(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text


def _read_answer(reply: Any, prompt: int, sampled: bool, scrub: Callable[[str], str]) -> Answer:
    choice = reply["choices"][0]
    logprobs = choice.get("logprobs") or {}
    values = logprobs.get("token_logprobs") or [
        it["logprob"] for it in logprobs.get("content") or []
    ]
    count = len(values) or (reply.get("usage") or {}).get("completion_tokens") or 0
    return Answer(
        prompt=prompt,
        sampled=sampled,
        # A server gives no ids, only how many there were.
        token_ids=[-1] * min(int(count), 10**6),
        text=scrub(_marked_text(choice)).encode(errors="replace").decode(),
        stopped=choice.get("finish_reason") != "length",
        surprisal=-sum(math.nan if it is None else it for it in values) / max(len(values), 1),
    )


def _marked_text(choice: Any) -> str:
    """The answer with markers put back where the server's parsers took them out."""
    message = choice.get("message") or {}
    calls = [_marked_call(call["function"]) for call in message.get("tool_calls") or []]
    said = "\n".join(filter(None, (message.get("content"), choice.get("text"), *calls)))
    # A reasoning model's whole output may be in `reasoning`, with `content` null.
    if thinking := message.get("reasoning") or message.get("reasoning_content"):
        return markers.THINK + thinking + (markers.END_THINK + said if said else "")
    return said


def _marked_call(function: Any) -> str:
    """The arguments stay as they were written, whether they parse or not."""
    arguments = function.get("arguments") or {}
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    name = json.dumps(function.get("name"))
    return f'{markers.CALL}{{"name": {name}, "arguments": {written}}}{markers.END_CALL}'
