"""Requests for completions, a few at a time, with a note of what goes wrong."""

import math
import re
import uuid
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal

from quantcheck._engines.server.http import Connection, RefusedError, ServerFailedError
from quantcheck._engines.server.logprobs import Step, read_prompt_steps
from quantcheck._engines.server.replies import Reply, read_reply
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._prompts.messages import message_text
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.served import Served

CHAT, PLAIN = "/chat/completions", "/completions"
# Some faults show only when requests are batched.
AT_ONCE = 7
# How servers say that a logprob can't go into JSON.
NOT_FINITE = re.compile(r"out of range float|\b(nan|-?inf|infinity)\b", re.IGNORECASE)
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Route:
    # How many of the likeliest tokens it gives at each position.
    top: int = 0
    # Whether it takes fields that are not OpenAI's. Most servers pass over those they don't know.
    takes_extras: bool = False


class Server:
    """Requests run in a thread's own event loop, so Ctrl-C cancels them in a notebook too."""

    def __init__(self, url: str, timeout: float) -> None:
        self._connection = Connection(url, timeout)
        self.url, self.clean, self.get = (
            self._connection.url,
            self._connection.clean,
            self._connection.request,
        )
        self.seen, self.model = Served(), ""
        self.context: int | None = None
        self.routes: dict[str, Route] = {}
        self._failed_trial: str | None = None

    @property
    def is_down(self) -> bool:
        return bool(self.seen.silence or self.seen.errors)

    @property
    def chat_path(self) -> str:
        """A base model has no chat template, and continues a conversation's text."""
        return PLAIN if list(self.routes) == [PLAIN] else CHAT

    def top(self, path: str) -> int:
        return self.routes.get(path, Route()).top

    def note(self, **facts: Any) -> None:
        facts["requests"] = self._connection.sent
        self.seen.server = self.seen.server.model_copy(update=facts)

    def each(
        self,
        work: Callable[[_Item], Awaitable[_Result]],
        items: Sequence[_Item],
        on_done: Callable[[float], None] = lambda _: None,
        at_once: int = AT_ONCE,
    ) -> dict[int, _Result]:
        """By the item's index. `seen` says why any is missing."""
        waiting, found = enumerate(items), dict[int, _Result]()

        async def worker() -> None:
            for index, item in waiting:
                try:
                    found[index] = await work(item)
                except (QuantcheckError, ServerFailedError, UnmeasurableError) as error:
                    self._note_failure(error)
                if self.seen.silence:
                    return
                on_done(len(found) / len(items))

        with start_blocking_portal() as portal:
            workers = range(0 if self.seen.silence else at_once)
            for done in as_completed([portal.start_task_soon(worker) for _ in workers]):
                done.result()
                if self.seen.silence:
                    portal.call(portal.stop, True)
                    break
        self.note()
        return dict(sorted(found.items()))

    def one(self, call: Callable[..., Awaitable[_Result]], *arguments: Any) -> _Result | None:
        return self.each(lambda it: call(*it), [arguments], at_once=1).get(0)

    def trial(self, call: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """For what it may not offer: the result, or the error, which is not held against it."""

        async def tried() -> Any:
            try:
                return await call(*arguments)
            except RefusedError as error:
                return error
            except ServerFailedError as error:
                self._failed_trial = str(error)
                return error

        return self.one(tried)

    def glance(self, path: str, *, at_root: bool = False) -> Any:
        return self.trial(self.get, path, None, at_root)

    async def complete(self, prompt: Prompt, *, top: bool = True, **fields: Any) -> Reply:
        """Greedily, unless `fields` say otherwise. Those that are not OpenAI's go in `extras`."""
        for_template = prompt.model_dump(
            include={"tools", "chat_template_kwargs"}, exclude_none=True
        )
        if prompt.messages and (self.chat_path == CHAT or for_template or prompt.pictures):
            path, asked = CHAT, fields | {"messages": prompt.messages} | for_template
        else:
            text = "".join(f"{message_text(it)}\n\n" for it in prompt.messages or ())
            path, asked = PLAIN, fields | {"prompt": text or prompt.text or prompt.token_ids}
        route = self.routes.get(path, Route())
        route = route if top else Route(0, route.takes_extras)
        try:
            return await self.post(path, {"logprobs": True if path == CHAT else 0} | asked, route)
        except (RefusedError, ServerFailedError) as error:
            said, is_refusal = str(error).removeprefix(self.url), isinstance(error, RefusedError)
        # Some servers have no logprobs, and none can put NaN into JSON.
        reply = await self.post(path, asked, Route(0, route.takes_extras))
        if NOT_FINITE.search(said):
            reply.answer.surprisal = math.nan
        else:
            (self.seen.refused_logprobs if is_refusal else self.seen.passing_errors).append(said)
        return reply

    async def score(self, token_ids: list[int], method: str) -> list[Step]:
        """Its logprobs at each of these tokens, but for the first."""
        route, asked = self.routes[PLAIN], {"prompt": token_ids}
        if method == "echo":
            # Echoed logprobs must not come short for a cache hit.
            reply = await self.post(PLAIN, asked | {"echo": True, "extras": cold()}, route)
            return reply.steps[: len(token_ids)]
        reply = await self.post(PLAIN, asked | {"prompt_logprobs": route.top}, Route())
        return read_prompt_steps(reply.prompt_logprobs, token_ids)

    async def post(self, path: str, asked: dict[str, Any], route: Route) -> Reply:
        body: dict[str, Any] = {"model": self.model, "max_tokens": 1, "temperature": 0, "seed": 0}
        body |= asked
        extras = body.pop("extras", {})
        if route.top:
            chat = {"logprobs": True, "top_logprobs": route.top}
            body |= chat if path == CHAT else {"logprobs": route.top}
        if route.takes_extras:
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, **extras}
        return read_reply(await self._connection.request(path, body), self.clean)

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, ServerFailedError):
            self.seen.errors.append(str(error))
            return
        if isinstance(error, QuantcheckError) and not self.seen.errors:
            if self._failed_trial is None or isinstance(error, RefusedError):
                raise error
            self.seen.errors.append(self._failed_trial)
        # It is silent, or has failed before and may have died of that.
        self.seen.silence = str(error)


def cold() -> dict[str, Any]:
    """Extras that keep a request from the prefix cache: vLLM's, and llama-server's."""
    return {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}


def warm(earlier: dict[str, Any]) -> dict[str, Any]:
    return earlier | {"cache_prompt": True}
