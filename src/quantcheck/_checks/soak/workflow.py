"""Send a soak's requests, and judge each reply as it comes."""

from itertools import takewhile
from typing import Literal

from quantcheck import _thresholds as thresholds
from quantcheck._checks.generation.answers import is_garbage, symptoms
from quantcheck._checks.soak.plan import Plan, Request
from quantcheck._checks.soak.records import SoakRecord
from quantcheck._checks.soak.saved import BadRequests
from quantcheck._checks.steps import ServerRun
from quantcheck._engines.openai.client import Route
from quantcheck._engines.openai.http import NotFiniteError, RefusedError, ServerFailedError
from quantcheck._engines.openai.long_texts import unless_too_long
from quantcheck._engines.openai.replies import Reply
from quantcheck._metrics.statistics import rate_test

AT_ONCE = 31
_PROGRESS_LINES = 10
# How many of the requests that looped are sent again alone, and the most in a control.
_RESENT, _MOST_CONTROL = 8, 1000
_MOST_ERRORS_NOTED = 100
_Outcome = Literal["healthy", "cancelled", "unanswered", "garbage", "errors", "loops"]


def on_server(run: ServerRun) -> None:
    if not run.soak:
        return
    found = run.server.seen.of(SoakRecord)
    found.asked = run.soak
    if run.server.is_down or not (plan := Plan(run)).prompts:
        return
    soak = _Soak(run, plan, found)
    try:
        soak.under_load()
        soak.without_load()
    except KeyboardInterrupt:
        found.is_interrupted = True


class _Soak:
    def __init__(self, run: ServerRun, plan: Plan, found: SoakRecord) -> None:
        self._server, self._on_progress = run.server, run.on_progress
        self._plan, self._found, self._bad = plan, found, BadRequests()
        self._looped: list[int] = []
        self._stage = f"soak, 0 of {found.asked:,} requests"

    def under_load(self) -> None:
        self._on_progress(self._stage, 0.0)
        self._server.drain(self._send_and_count, iter(range(self._found.asked)), AT_ONCE)

    def without_load(self) -> None:
        """Measure the rate of loops one request at a time, while load could still be to blame."""
        found, size = self._found, min(self._found.asked, _MOST_CONTROL)

        def could_be_load() -> bool:
            p_value = rate_test(found.loops, found.judged, found.control_loops, size)
            return p_value < thresholds.REGRESSION_SIGNIFICANCE and not self._server.is_down

        if not could_be_load():
            return
        stage = "soak, without load"
        self._on_progress(stage, None)
        # Most loops are the model's own, and those come again. That is quick to see.
        again = self._server.each(self._send, self._looped, at_once=1).values()
        if 2 * sum(outcome == "loops" for outcome, *_ in again) > len(self._looped):
            return

        async def control(number: int) -> None:
            outcome, *_ = await self._send(number)
            found.control += outcome in ("healthy", "loops")
            found.control_loops += outcome == "loops"
            self._on_progress(stage, number / size)

        self._server.drain(control, takewhile(lambda _: could_be_load(), range(size)), 1)

    async def _send_and_count(self, number: int) -> None:
        outcome, request, text = await self._send(number)
        found = self._found
        found.sent += 1
        if outcome != "healthy":
            setattr(found, outcome, getattr(found, outcome) + 1)
        if outcome in ("garbage", "errors", "loops"):
            self._save(outcome, request, self._server.shown(text))
        # In a log, each new stage is a line.
        if found.sent % max(1, found.asked // _PROGRESS_LINES) == 0:
            bad = found.garbage + found.errors
            self._stage = f"soak, {found.sent:,} of {found.asked:,} requests, {bad:,} bad"
        self._on_progress(self._stage, found.sent / found.asked)

    def _save(self, outcome: _Outcome, request: Request, text: str) -> None:
        found, server = self._found, self._server
        if outcome == "garbage":
            found.first_garbage = found.first_garbage or repr(text[:60])
        elif outcome == "errors" and found.errors <= _MOST_ERRORS_NOTED:
            server.seen.errors.append(f"{text}, in the soak")
        elif outcome == "loops" and len(self._looped) < _RESENT:
            found.first_loop = found.first_loop or repr(text[-60:])
            self._looped.append(request.number)
        path, fields = server.request_for(request.prompt)
        body = server.as_sent(path, fields | request.required, request.optional)
        self._bad.add(request.number, path, body, outcome, text)
        found.saved = str(self._bad.path) if self._bad.path else None

    async def _send(self, number: int) -> tuple[_Outcome, Request, str]:
        """Send one request, and return what came of it with the reply's text or the error."""
        request = self._plan.request(number)
        try:
            if (reply := await unless_too_long(self._post(request))) is None:
                request = self._plan.request(number, with_prefix=False)
                reply = await self._post(request)
        except RefusedError:
            reply = None
        except ServerFailedError as error:
            return "garbage" if isinstance(error, NotFiniteError) else "errors", request, str(error)
        if reply is None or reply.withheld:
            return "unanswered", request, ""
        answer, asked = reply.answer, request.prompt.preview
        answer.sampled = bool(request.optional["temperature"])
        if request.chunks:
            answer.stopped = False
            is_bad = len(answer.text) >= thresholds.LEAST_GARBAGE_LENGTH and is_garbage(
                answer, asked
            )
            return "garbage" if is_bad else "cancelled", request, answer.text
        # A parser holds back a tool call that the limit cut, which leaves nothing.
        if request.prompt.tools and not (answer.stopped or answer.text):
            return "unanswered", request, ""
        if is_garbage(answer, asked):
            return "garbage", request, answer.text
        return "loops" if symptoms(answer, asked) else "healthy", request, answer.text

    async def _post(self, request: Request) -> Reply:
        path, fields = self._server.request_for(request.prompt)
        fields |= request.required
        return await self._server.post(
            path, fields, Route(), request.optional, chunks=request.chunks
        )
