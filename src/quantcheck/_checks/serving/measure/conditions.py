"""The server against itself: each request under one condition, and a control without it."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantcheck._checks.serving.metrics import kl_between
from quantcheck._checks.serving.rules.conditions import goes_wrong
from quantcheck._engines.openai.client import COMPLETIONS, CONCURRENCY, Server, cold, warm
from quantcheck._engines.openai.http import RefusedError
from quantcheck._engines.openai.logprobs import Step
from quantcheck._engines.openai.long_texts import as_long_as_fits
from quantcheck._engines.openai.replies import Reply
from quantcheck._errors import UnmeasurableError
from quantcheck._options.presets import Preset
from quantcheck._progress import OnProgress
from quantcheck._prompts.long_document import long_document
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import RAN, not_applicable, skipped
from quantcheck._schema.served import Contrast

_TOKENS = 8
_QUESTIONS = (
    "What kind of document is this?",
    "Describe the weather on these days.",
    "Which goods came, and where were they taken?",
    "Who might have written this, and why?",
)
_FOLLOW_UP = "Thank you. Now tell me about the sea."
_OPENINGS = (
    "The history of the printing press begins",
    "When the storm had passed, the fishermen",
    "A good way to learn a language is",
    "The recipe calls for three",
)
# Any model goes on with this in the same way, whatever came before it.
_COUNTING = "\n\nNow count upwards: " + "".join(f"{number}, " for number in range(21, 41)).rstrip()
# How often the range is halved in which a long prompt goes wrong.
_BISECTIONS = 4


class _InapplicableError(Exception):
    """The server has no such condition, or no way to show it."""


@dataclass(frozen=True, slots=True)
class _Turn:
    prompt: Prompt
    extras: dict[str, Any]
    reply: Reply
    words: int


def check_conditions(server: Server, preset: Preset, on_progress: OnProgress) -> None:
    """Run each serving check, and note its contrasts and status in `server.seen`."""
    trials = _Trials(server, preset)
    # Each with the number of requests that it takes.
    plan: dict[str, tuple[Callable[[], Iterator[Contrast]], int]] = {
        "prefix-cache": (trials.cache, 2 * len(_QUESTIONS)),
        "later-turn": (trials.turns, 2 * len(_QUESTIONS)),
        "load": (trials.load, len(_OPENINGS) + CONCURRENCY),
        "decode": (trials.decode, 2 * len(_OPENINGS)),
        "long-prompt": (trials.long_prompt, 2),
    }
    stage = f"serving checks, in {sum(count for _, count in plan.values())} requests"
    for number, (name, (trial, _)) in enumerate(plan.items()):
        on_progress(stage, number / len(plan))
        if server.is_down:
            return
        try:
            server.seen.contrasts[name], server.seen.checks[name] = trials.run(trial), RAN
        except _InapplicableError as error:
            server.seen.checks[name] = not_applicable(str(error))
        except UnmeasurableError as error:
            server.seen.checks[name] = skipped(str(error))
            server.seen.errors = [f"{error}, in the {name} check" for error in server.seen.errors]


class _Trials:
    """The requests of each serving check. A method yields (control, tested) contrasts."""

    def __init__(self, server: Server, preset: Preset) -> None:
        self._server, self._longest = server, preset.longest_prompt
        self._first_turns: list[_Turn] = []
        # The finish reason of an answer that the server withheld, in the check that is running.
        self._withheld: str | None = None

    def run(self, trial: Callable[[], Iterator[Contrast]]) -> list[Contrast]:
        self._withheld = None
        contrasts = list(trial())
        if self._withheld:
            reason = self._server.shown(self._withheld)
            raise UnmeasurableError(f"the server ended an answer with {reason!r:.60}")
        return contrasts

    def cache(self) -> Iterator[Contrast]:
        """Contrast a cold request with its prefix-cache hit.

        A hit takes a whole block, which is 16 tokens on a GPU and over 500 in a hybrid model.
        """
        hits = []
        for question in _QUESTIONS:
            first = self._fitting(
                min(self._longest, 2048), partial(_question_about, question), room=128
            )
            self._first_turns.append(first)
            again = self._ask(first.prompt, warm(first.extras))
            hits.append(again.cached_tokens)
            yield _contrast(first.reply, again)
        if set(hits) == {0}:
            raise _InapplicableError("the server says that nothing came from its cache")

    def turns(self) -> Iterator[Contrast]:
        """Contrast a cold second turn with one that reads what the first turn left in the cache.

        That includes what was cached while decoding.
        """
        if not self._first_turns:
            raise UnmeasurableError("no first turn was answered")
        for first in self._first_turns:
            assistant_turn = {
                "role": "assistant",
                "content": first.reply.answer.text.strip() or "Well.",
            }
            messages = [
                *(first.prompt.messages or ()),
                assistant_turn,
                *(_chat(_FOLLOW_UP).messages or ()),
            ]
            prompt = Prompt(kind="chat", messages=messages)
            later = self._ask(prompt, warm(first.extras))
            contrast = _contrast(self._ask(prompt, cold()), later)
            yield contrast.model_copy(update={"plain": first.reply.answer})

    def load(self) -> Iterator[Contrast]:
        """Contrast requests sent one at a time with the same requests sent concurrently."""
        prompts = [_chat(f"{_unique_prefix()} Go on from this: {opening}") for opening in _OPENINGS]
        serial = [self._ask(prompt, cold()) for prompt in prompts]
        order = [number % len(prompts) for number in range(CONCURRENCY)]
        concurrent = self._server.each(lambda index: self._request(prompts[index], cold()), order)
        self._require_up()
        return (_contrast(serial[order[index]], reply) for index, reply in concurrent.items())

    def decode(self) -> Iterator[Contrast]:
        """Contrast the last decoded position with the same position at the end of a prefill."""
        if not self._server.top(COMPLETIONS):
            raise _InapplicableError("the server gives no logprobs for a text that it continues")
        count = 0
        for number, opening in enumerate(_OPENINGS, start=1):
            text = f"{_unique_prefix()} {opening}"
            decoded = self._ask(Prompt(kind="text", text=text), cold(), number * _TOKENS // 2)
            before = [step.token for step in decoded.steps[:-1]]
            if decoded.prompt_ids and all(isinstance(token, int) for token in before):
                prompt = Prompt(kind="text", token_ids=[*decoded.prompt_ids, *before])
            else:
                prompt = Prompt(kind="text", text=text + "".join(decoded.texts[:-1]))
            prefilled = self._ask(prompt, cold(), 1)
            # As text, the same words may come out as other tokens.
            if before and prefilled.prompt_tokens == (decoded.prompt_tokens or 0) + len(before):
                kl = _kl_until_divergence(prefilled.steps, decoded.steps[-1:])
                count += len(kl)
                yield Contrast(plain=prefilled.answer, tested=decoded.answer, kl=kl)
        if not count:
            raise _InapplicableError("the server can't be given its own tokens back")

    def long_prompt(self) -> Iterator[Contrast]:
        """Contrast counting after a short prompt with counting after a long one."""

        def prompt(text: str) -> Prompt:
            text = f"{_unique_prefix()}\n{text}{_COUNTING}"
            return Prompt(kind="text", text=text) if has_completions else _chat(text)

        has_completions = COMPLETIONS in self._server.routes
        short = self._ask(prompt(""), cold())
        long = self._fitting(max(1024, 2 * self._longest), prompt, room=2 * _TOKENS + 128)

        def contrast(reply: Reply) -> Contrast:
            found = _contrast(short, reply)
            # In a chat, a model may answer a long text in other words.
            return found if has_completions else found.model_copy(update={"kl": []})

        yield contrast(long.reply)
        if not goes_wrong(contrast(long.reply)):
            return
        # By the number of words: the reply to the longest healthy prompt, and the shortest other.
        healthy, broken = (0, short), (long.words, long.reply)
        for _ in range(_BISECTIONS):
            words = (healthy[0] + broken[0]) // 2
            tried = words, self._ask(prompt(long_document(words)), cold())
            healthy, broken = (
                (healthy, tried) if goes_wrong(contrast(tried[1])) else (tried, broken)
            )
        if (low := healthy[1].prompt_tokens) and (high := broken[1].prompt_tokens):
            self._server.seen.long_prompt_onset = low, high

    def _fitting(self, tokens: int, prompt_of: Callable[[str], Prompt], room: int) -> _Turn:
        """Send a document of about this many tokens, or as much of it as the server takes."""
        sent: dict[int, tuple[Prompt, dict[str, Any]]] = {}

        async def send(words: int) -> Reply:
            sent[words] = prompt_of(long_document(words)), cold()
            return await self._request(*sent[words])

        if found := as_long_as_fits(self._server, tokens, room, send):
            return _Turn(*sent[found[0]], found[1], found[0])
        self._require_up()
        raise _InapplicableError("the server's context is too short for it")

    def _ask(self, prompt: Prompt, extras: dict[str, Any], tokens: int = _TOKENS) -> Reply:
        async def refusable() -> Reply | RefusedError:
            try:
                return await self._request(prompt, extras, tokens)
            except RefusedError as error:
                return error

        reply = self._server.one(refusable)
        self._require_up()
        if not isinstance(reply, Reply):
            raise UnmeasurableError(str(reply))
        return reply

    async def _request(self, prompt: Prompt, extras: dict[str, Any], most: int = _TOKENS) -> Reply:
        reply = await self._server.complete(prompt, max_tokens=most, **extras)
        if reply.withheld:
            self._withheld = reply.withheld
        return reply

    def _require_up(self) -> None:
        if self._server.is_down:
            raise UnmeasurableError(self._server.seen.silence or "the server failed")


def _contrast(plain: Reply, tested: Reply) -> Contrast:
    kl = _kl_until_divergence(plain.steps, tested.steps)
    length = tested.prompt_tokens
    return Contrast(plain=plain.answer, tested=tested.answer, kl=kl, prompt_tokens=length)


def _kl_until_divergence(plain: list[Step], tested: list[Step]) -> list[float]:
    """Return KL at each step, up to the first at which the two replies choose other tokens."""
    kl = []
    for ours, theirs in zip(plain, tested, strict=False):
        if len(ours.top) > 1 and len(theirs.top) > 1:
            kl.append(kl_between(ours.top, theirs.top))
        if ours.token != theirs.token:
            break
    return kl


def _question_about(question: str, text: str) -> Prompt:
    return _chat(f"{_unique_prefix()}\n{text}\n\n{question}")


def _chat(text: str) -> Prompt:
    return Prompt(kind="chat", messages=[{"role": "user", "content": text}])


def _unique_prefix() -> str:
    """Return a prefix that no cache holds, for servers that can't be told to skip theirs."""
    return f"Note {random.SystemRandom().randrange(10**5, 10**6)}."
