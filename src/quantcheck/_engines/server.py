"""A running OpenAI-compatible server."""

import math
import re
from collections.abc import Callable
from concurrent.futures import as_completed
from contextlib import suppress
from typing import Any

from anyio.from_thread import start_blocking_portal

from quantcheck._engines.http import Connection, RefusedError, ServerFailedError
from quantcheck._engines.replies import read_answer
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._options.presets import SAMPLING_TEMPERATURE, Preset
from quantcheck._prompts.messages import message_text, picture_part
from quantcheck._prompts.pictures import encoded
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Served

# Some faults show only when requests are batched.
_AT_ONCE = 7
# How servers say that a logprob can't go into JSON.
_NOT_FINITE = re.compile(r"out of range float|\b(nan|-?inf|infinity)\b", re.IGNORECASE)
# llama-server refuses a picture with a status of 500.
_UNSUPPORTED = re.compile(r"(not |un)support", re.IGNORECASE)


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


class Server:
    """Requests run in a thread's own event loop, so Ctrl-C cancels them in a notebook too."""

    def __init__(self, url: str, timeout: float) -> None:
        self._connection = Connection(url, timeout)
        self.url, self.seen = self._connection.url, Served()

    def first_model(self) -> str | None:
        """None if the server could not say, and `seen` then has why."""
        with start_blocking_portal() as portal:
            listed = portal.call(self._noting, self._connection.request, "/models")
        if self.seen.silence or self.seen.errors:
            return None
        with suppress(LookupError, TypeError):
            if isinstance(name := listed["data"][0]["id"], str):
                return self._connection.clean(name)
        raise QuantcheckError(f"{self.url} lists no model. Name one with --model.")

    def most_pictures(self, model: str) -> float:
        """In one prompt, found by trial. A fault is left for the questions that follow."""
        from quantcheck._prompts.drawings import shapes

        part = picture_part(encoded(shapes()))

        async def refusal(count: int) -> Exception | None:
            content = [*[part] * count, {"type": "text", "text": "Hello."}]
            body = {"model": model, "max_tokens": 1, "temperature": 0}
            body["messages"] = [{"role": "user", "content": content}]
            try:
                await self._connection.request("/chat/completions", body)
            except (QuantcheckError, ServerFailedError, UnmeasurableError) as error:
                return error
            return None

        with start_blocking_portal() as portal:
            error = portal.call(refusal, 1)
            if error is None:
                return 1 if isinstance(portal.call(refusal, 2), RefusedError) else math.inf
            if not isinstance(error, ServerFailedError) or _UNSUPPORTED.search(str(error)):
                return 0
            # It failed on the picture, unless it fails without one too.
            return 0 if portal.call(refusal, 0) else 1

    def ask(
        self, model: str, prompts: list[Prompt], preset: Preset, on_done: Callable[[float], None]
    ) -> None:
        plain = [index for index, it in enumerate(prompts) if not it.pictures]
        asked = [index for index in plain if prompts[index].messages is not None] or plain
        plan = [(i, False) for i in asked] + [(i, True) for i in asked[: preset.sampled_answers]]
        plan += [(index, False) for index, it in enumerate(prompts) if it.pictures]
        self.seen.asked, waiting = len(plan), iter(plan)

        async def work() -> None:
            for index, sampled in waiting:
                await self._noting(self._answer, model, prompts[index], index, sampled, preset)
                if self.seen.silence:
                    return
                on_done((len(self.seen.answers) + len(self.seen.errors)) / len(plan))

        with start_blocking_portal() as portal:
            for worker in as_completed([portal.start_task_soon(work) for _ in range(_AT_ONCE)]):
                worker.result()
                if self.seen.silence:
                    portal.call(portal.stop, True)
                    break
        self.seen.answers.sort(key=lambda it: (it.sampled, it.prompt))

    async def _noting(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await call(*arguments)
        except ServerFailedError as error:
            self.seen.errors.append(str(error))
        except UnmeasurableError as error:
            self.seen.silence = str(error)
        except QuantcheckError as error:
            if not self.seen.errors:
                raise
            # It has failed before, and may have died of that.
            self.seen.silence = str(error)
        return None

    async def _answer(
        self, model: str, prompt: Prompt, index: int, sampled: bool, preset: Preset
    ) -> None:
        body = {"model": model, "max_tokens": preset.max_new_tokens, "seed": index}
        body["temperature"] = SAMPLING_TEMPERATURE if sampled else 0
        for_template = prompt.model_dump(
            include={"tools", "chat_template_kwargs"}, exclude_none=True
        )
        chat = "/chat/completions", body | {"messages": prompt.messages} | for_template
        text = "\n\n".join(map(message_text, prompt.messages or [])) or prompt.text
        plain = "/completions", body | {"prompt": text or prompt.token_ids}
        try:
            reply = await self._complete(*(chat if prompt.messages else plain))
        except RefusedError as refusal:
            if for_template or prompt.pictures or "chat template" not in str(refusal):
                raise
            reply = await self._complete(*plain)
        self.seen.answers.append(read_answer(reply, index, sampled, self._connection.clean))

    async def _complete(self, path: str, body: dict[str, Any]) -> Any:
        try:
            asked = body | {"logprobs": True if "chat" in path else 0}
            return await self._connection.request(path, asked)
        except (RefusedError, ServerFailedError) as error:
            said, is_refusal = str(error).removeprefix(self.url), isinstance(error, RefusedError)
        # Some servers have no logprobs, and none can put NaN into JSON.
        reply = await self._connection.request(path, body)
        if _NOT_FINITE.search(said):
            self.seen.not_finite += 1
        else:
            (self.seen.refused_logprobs if is_refusal else self.seen.passing_errors).append(said)
        return reply
