"""Requests for completions, a few at a time, with a note of what goes wrong."""

import math
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal
from pydantic import SecretStr

from quantcheck._engines.openai.fields import Body, OptionalFields
from quantcheck._engines.openai.http import (
    Connection,
    NotFiniteError,
    RefusedError,
    ServerFailedError,
    UnreachableError,
    unless_it_died,
)
from quantcheck._engines.openai.logprobs import Step, read_prompt_steps
from quantcheck._engines.openai.replies import Reply, read_reply
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.served import Served

CHAT, COMPLETIONS = "/chat/completions", "/completions"
# Some faults show only when requests are batched.
CONCURRENCY = 7
# vLLM's fields. Most other servers pass over those that they don't know.
_TOKEN_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
# Without it, a stream does not say how many tokens it had.
STREAM_USAGE = {"stream_options": {"include_usage": True}}
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Route:
    """The logprobs that one of a server's routes gives."""

    # How many top logprobs there are at each position.
    top: int = 0
    # Logits come in place of logprobs, as they do under vLLM's --logprobs-mode raw_logits.
    gives_logits: bool = False


class Server:
    """A server, and what has been seen of it.

    Requests run in a thread's own event loop, so Ctrl-C cancels them in a notebook too.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self._connection = Connection(url, timeout)
        self.url, self.shown, self.get = (
            self._connection.url,
            self._connection.shown,
            self._connection.request,
        )
        self.seen, self.model = Served(api_key=SecretStr(self._connection.key)), ""
        self.context: int | None = None
        self.routes: dict[str, Route] = {}
        self._fields: dict[str, OptionalFields] = defaultdict(OptionalFields)
        self._failed_trial: str | None = None

    @property
    def is_down(self) -> bool:
        return bool(self.seen.silence or self.seen.errors)

    @property
    def chat_path(self) -> str:
        """The route for chats. A base model has no chat template, and continues their text."""
        return COMPLETIONS if list(self.routes) == [COMPLETIONS] else CHAT

    @property
    def is_greedy(self) -> bool:
        """Whether answers are greedy. A server that refuses a temperature of 0 samples."""
        return not any("temperature" in fields.refused for fields in self._fields.values())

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
        at_once: int = CONCURRENCY,
    ) -> dict[int, _Result]:
        """Run `work` on the items concurrently. Results are by index: `seen` explains any gap."""
        found = dict[int, _Result]()

        async def keep(numbered: tuple[int, _Item]) -> None:
            found[numbered[0]] = await work(numbered[1])
            on_done(len(found) / len(items))

        self.drain(keep, enumerate(items), at_once)
        return dict(sorted(found.items()))

    def drain(
        self, work: Callable[[_Item], Awaitable[None]], waiting: Iterator[_Item], at_once: int
    ) -> None:
        """Run `work` on each item, `at_once` at a time, until they end or the server is silent."""

        async def worker() -> None:
            for item in waiting:
                try:
                    await work(item)
                except (QuantcheckError, ServerFailedError, UnmeasurableError) as error:
                    self._note_failure(error)
                if self.seen.silence:
                    return

        try:
            with start_blocking_portal() as portal:
                workers = range(0 if self.seen.silence else at_once)
                for done in as_completed([portal.start_task_soon(worker) for _ in workers]):
                    done.result()
                    if self.seen.silence:
                        portal.call(portal.stop, True)
                        break
        finally:
            self.note()

    def one(self, call: Callable[..., Awaitable[_Result]], *arguments: Any) -> _Result | None:
        return self.each(lambda given: call(*given), [arguments], at_once=1).get(0)

    def trial(self, call: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Try what the server may not support. Gives the result, or the error, as no fault."""

        async def tried() -> Any:
            try:
                return await call(*arguments)
            except RefusedError as error:
                return error
            except ServerFailedError as error:
                self._failed_trial = str(error)
                return error

        return self.one(tried)

    def try_get(self, path: str, *, at_root: bool = False) -> Any:
        """A GET that the run can do without: the reply's JSON, or None."""

        async def get() -> Any:
            with suppress(RefusedError, ServerFailedError, UnmeasurableError):
                return await self.get(path, None, at_root)
            return None

        return self.one(get)

    def request_for(self, prompt: Prompt) -> tuple[str, Body]:
        """The route that takes a prompt, and the fields that say what it is."""
        for_template = prompt.model_dump(
            include={"tools", "chat_template_kwargs"}, exclude_none=True
        )
        if prompt.messages and (self.chat_path == CHAT or for_template or prompt.images):
            return CHAT, {"messages": prompt.messages} | for_template
        text = prompt.as_text if prompt.messages else prompt.text
        return COMPLETIONS, {"prompt": text or prompt.token_ids}

    def as_sent(self, path: str, asked: Body, optional: Body) -> Body:
        """A request's body as `post` sends it, less the fields that ask for token ids."""
        return self._fields[path].as_sent({"model": self.model} | asked, optional)

    async def complete(self, prompt: Prompt, *, top: bool = True, **optional: Any) -> Reply:
        """Complete a prompt, greedily unless `optional` says otherwise. Refused fields are cut."""
        path, asked = self.request_for(prompt)
        route = self.routes.get(path, Route())
        bare = replace(route, top=0)
        logprobs = {"logprobs": True if path == CHAT else 0}
        try:
            return await self.post(path, logprobs | asked, route if top else bare, optional)
        except (RefusedError, ServerFailedError) as error:
            failure = error
        # Some servers have no logprobs, and none can put NaN into JSON.
        with unless_it_died(failure):
            reply = await self.post(path, asked, bare, optional)
        if isinstance(failure, NotFiniteError):
            reply.answer.surprisal = math.nan
        elif isinstance(failure, RefusedError):
            self.seen.refused_logprobs.append(str(failure))
        else:
            self.seen.passing_errors.append(f"{failure}, until it was sent without logprobs")
        return reply

    async def score(self, token_ids: list[int], method: str) -> list[Step]:
        """The server's prompt logprobs for these tokens, of which the first has none.

        The list is empty if the server left some out.
        """
        route, asked = self.routes[COMPLETIONS], {"prompt": token_ids}
        try:
            if method == "echo":
                # Echoed logprobs must not come short for a cache hit.
                steps = (await self.post(COMPLETIONS, asked | {"echo": True}, route, cold())).steps
                steps = list(map(Step.identified, steps, token_ids))
            else:
                reply = await self.post(
                    COMPLETIONS, asked | {"prompt_logprobs": route.top}, Route()
                )
                steps = read_prompt_steps(reply.prompt_logprobs, token_ids)
        except NotFiniteError:
            return [Step(token, math.nan, {token: math.nan}, route.top) for token in token_ids]
        is_whole = len(steps) == len(token_ids) and all(
            step.listed and step.top for step in steps[1:]
        )
        return steps if is_whole else []

    async def post(
        self,
        path: str,
        asked: Body,
        route: Route,
        optional: Body | None = None,
        is_probe: bool = False,
        chunks: int | None = None,
    ) -> Reply:
        """One request. `asked` is sent as it stands, and of `optional` what the server takes.

        A stream is cancelled after `chunks`, if that is given.
        """
        required: Body = {"model": self.model} | asked
        if route.top:
            chat = {"logprobs": True, "top_logprobs": route.top}
            required |= chat if path == CHAT else {"logprobs": route.top}
        optional = {"max_tokens": 1, "temperature": 0, "seed": 0} | _TOKEN_IDS | (optional or {})

        async def send(body: Body) -> Reply:
            content = await self._connection.request(path, body, chunks=chunks)
            self._failed_trial = None
            reply = read_reply(content, optional["max_tokens"], are_logits=route.gives_logits)
            if body.get("tools"):
                reply.answer.parsed_calls = len(reply.parts.calls)
            return reply

        async def send_twice(body: Body) -> Reply:
            """One failure may be a gateway's, or a client's that hung up."""
            try:
                return await send(body)
            except NotFiniteError:
                raise
            except ServerFailedError as error:
                with unless_it_died(error):
                    reply = await send(body)
                self.seen.passing_errors.append(str(error))
                return reply

        return await self._fields[path].send(send_twice, required, optional, is_probe=is_probe)

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, ServerFailedError):
            self.seen.errors.append(str(error))
            return
        is_gone = isinstance(error, UnreachableError) and self._connection.has_answered
        if isinstance(error, QuantcheckError) and not (is_gone or self.seen.errors):
            raise error
        if is_gone and self._failed_trial and not self.seen.errors:
            # The server failed on a trial, and may have died of that.
            self.seen.errors.append(self._failed_trial)
        self.seen.silence = str(error).removesuffix(".")


def response_format(prompt: Prompt) -> Body:
    """The field that holds an answer to its prompt's JSON schema, if it has one."""
    if not (prompt.traffic and prompt.traffic.json_schema):
        return {}
    schema = {"name": "answer", "schema": prompt.traffic.json_schema}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def cold() -> dict[str, Any]:
    """Fields that keep a request from the prefix cache: vLLM's, and llama-server's."""
    return {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}


def warm(earlier: dict[str, Any]) -> dict[str, Any]:
    """Fields that let a request hit the prefix cache that an earlier one filled."""
    return earlier | {"cache_prompt": True}
