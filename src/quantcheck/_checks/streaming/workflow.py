"""Send the same greedy requests unstreamed and streamed, until any difference is explained."""

import json
from collections.abc import Callable
from typing import NamedTuple

from quantcheck import _thresholds as thresholds
from quantcheck._checks.steps import ServerRun
from quantcheck._checks.streaming.metrics import difference
from quantcheck._checks.streaming.records import Reading, StreamRecord, Trial
from quantcheck._engines.openai.client import STREAM_USAGE, Route, Server
from quantcheck._engines.openai.features import is_fault
from quantcheck._engines.openai.http import RefusedError
from quantcheck._engines.openai.replies import Reply
from quantcheck._files import json_or_text
from quantcheck._prompts.markers import unmarked
from quantcheck._prompts.replies import thinking_state
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Answer

# Most tokenizers split these characters, so a stream has to hold their first bytes back.
_SPLIT_CHARACTERS = Prompt(
    kind="chat", messages=[{"role": "user", "content": "Repeat this exactly: 🦊 鬱蒼 ขอบคุณ 🧭"}]
)


class _Asked(NamedTuple):
    prompt: Prompt
    max_tokens: int
    trial: Trial


def on_server(run: ServerRun) -> None:
    server, found = run.server, run.server.seen.of(StreamRecord)
    if server.is_down:
        return
    found.refusal = _refusal(server)
    asked = [] if found.refusal else _chosen(run)
    run.on_progress(f"streaming {len(asked)} prompts", None)
    # The first two unstreamed answers show how far the server is from itself.
    _send(server, [(one, False) for one in asked])
    waiting = asked
    for _ in range(thresholds.STREAM_ROUNDS):
        _send(server, [(one, is_streamed) for one in waiting for is_streamed in (False, True)])
        waiting = [
            one for one in waiting if (seen := difference(one.trial)) and not seen.is_certain
        ]
    found.trials = [one.trial for one in asked if one.trial.streamed and one.trial.unstreamed]


def _refusal(server: Server) -> str | None:
    path, fields = server.request_for(_SPLIT_CHARACTERS)
    outcome = server.trial(server.post, path, fields | {"stream": True}, Route(), STREAM_USAGE)
    if isinstance(outcome, Reply):
        return None if outcome.is_streamed else "the server answers whole when asked to stream"
    return None if is_fault(outcome) or outcome is None else f"the server refuses: {outcome}"


def _chosen(run: ServerRun) -> list[_Asked]:
    """Choose prompts by their answers so far: plain, not ASCII, with tools, and reasoned."""
    pairs = [
        (prompt, answer)
        for answer in run.server.seen.answers
        if (prompt := run.prompts[answer.prompt]) and not prompt.images
    ]
    greedy = [(prompt, answer) for prompt, answer in pairs if not answer.sampled]
    plain = [(prompt, answer) for prompt, answer in greedy if not prompt.tools]
    with_tools = [pair for pair in greedy if pair[0].tools and pair[1].stopped]
    each = max(1, run.preset.sampled_answers // 4)
    picked = [
        *sorted(plain, key=lambda pair: (not pair[1].stopped, -len(pair[1].text)))[:each],
        *sorted(plain, key=lambda pair: -_non_ascii(pair[1]))[:each],
        *sorted(with_tools, key=lambda pair: -(pair[1].parsed_calls or 0))[: 2 * each],
    ]
    limits = [(prompt, run.preset.max_new_tokens) for prompt, _ in picked]
    limits.append((_SPLIT_CHARACTERS, run.preset.max_new_tokens))
    # A stream's parser changes state where thinking ends in content, and where it ends in a call.
    reasoned = [
        pair for pair in pairs if pair[0].traffic and pair[1].sampled and _has_thought(pair[1])
    ]
    reasoned.sort(key=lambda pair: -len(pair[1].token_ids))
    shortest = {bool(answer.parsed_calls): (prompt, answer) for prompt, answer in reasoned}
    limits += [
        (prompt, max(2 * len(answer.token_ids), run.preset.max_new_tokens))
        for prompt, answer in shortest.values()
    ]
    unique = {prompt.digest: (prompt, limit) for prompt, limit in limits}
    return [
        _Asked(prompt, limit, Trial(prompt=prompt.preview)) for prompt, limit in unique.values()
    ]


def _has_thought(answer: Answer) -> bool:
    return answer.stopped and thinking_state(answer.text, answer.stopped) == "valid"


def _non_ascii(answer: Answer) -> int:
    return sum(not char.isascii() for char in answer.text)


def _send(server: Server, requests: list[tuple[_Asked, bool]]) -> None:
    """Send each request, streamed or not, and add its answer to its trial."""

    async def send(request: tuple[_Asked, bool]) -> None:
        (prompt, max_tokens, trial), is_streamed = request
        path, fields = server.request_for(prompt)
        optional = {"max_tokens": max_tokens, **(STREAM_USAGE if is_streamed else {})}
        try:
            reply = await server.post(path, fields | {"stream": is_streamed}, Route(), optional)
        except RefusedError:
            # Its context may be too short for the limit, or it may not stream tools.
            return
        # Of a call that the limit cut, a stream has sent the start, and the other answer nothing.
        if not reply.withheld and (reply.answer.stopped or not prompt.tools):
            (trial.streamed if is_streamed else trial.unstreamed).append(
                _reading(reply, server.shown)
            )

    if requests and not server.is_down:
        server.each(send, requests)


def _reading(reply: Reply, shown: Callable[[str], str]) -> Reading:
    """`shown` makes a text safe to quote."""
    (reasoning, content, calls), answer = reply.parts, reply.answer
    reasoning, content = reasoning.strip(), " ".join(content.split()) if calls else content.strip()
    arguments = [json.dumps(json_or_text(text), ensure_ascii=False) for _, text in calls]
    text = shown("".join((reasoning, content, *arguments)))
    parts = [name for name, part in (("reasoning", reasoning), ("content", content)) if part]
    parts += [f"a call of {shown(str(name))!r:.60}" for name, _ in calls]
    return Reading(
        # Unstreamed, thinking that the limit cut may be given as content.
        text=text if answer.stopped else unmarked(text).strip(),
        stopped=answer.stopped,
        parts=", ".join(parts) or "nothing",
        token_ids=answer.token_ids if min(answer.token_ids, default=-1) >= 0 else [],
    )
