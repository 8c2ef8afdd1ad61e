"""Send the tasks' requests to a server's completions route."""

import math

from quantcheck._engines.openai.client import COMPLETIONS, Route, Server
from quantcheck._engines.openai.features import best_scoring
from quantcheck._engines.openai.http import RefusedError
from quantcheck._errors import UnmeasurableError
from quantcheck._progress import OnProgress
from quantcheck._schema.tasks import TaskReplies, TaskReply, TaskRequest

_AT_ONCE = 32


def server_replies(
    server: Server, requests: list[TaskRequest], on_progress: OnProgress
) -> TaskReplies:
    """Raises UnmeasurableError unless the server answers every request."""
    if COMPLETIONS not in server.routes:
        raise UnmeasurableError("tasks need the server's /completions route")
    method = None
    if scored := next((request for request in requests if request.scored), None):
        method = best_scoring(server, scored.token_ids[:4])
        if method not in ("prompt_logprobs", "echo") or server.routes[COMPLETIONS].gives_logits:
            raise UnmeasurableError("loglikelihood tasks need prompt logprobs, and it gives none")
    refusals: list[str] = []

    async def ask(request: TaskRequest) -> TaskReply | None:
        try:
            if not refusals:
                return await (
                    _score(server, request, method or "")
                    if request.scored
                    else _generate(server, request)
                )
        except RefusedError as error:
            refusals.append(str(error).removesuffix("."))
        return None

    stage = f"tasks, in {len(requests):,} requests"
    found = server.each(ask, requests, lambda done: on_progress(stage, done), _AT_ONCE)
    replies = {requests[index].digest: reply for index, reply in found.items() if reply}
    if len(replies) < len(requests):
        why = refusals[0] if refusals else server.seen.silence or "the server failed"
        raise UnmeasurableError(f"{len(requests) - len(replies):,} requests got no answer: {why}")
    return replies


async def _score(server: Server, request: TaskRequest, method: str) -> TaskReply:
    if not (steps := (await server.score(request.token_ids, method))[-request.scored :]):
        raise RefusedError("The server left positions out of a prompt's logprobs.")
    logprobs = [-math.inf if step.logprob is None else step.logprob for step in steps]
    likeliest = (max(step.top.values()) for step in steps)
    return TaskReply(logprob=sum(logprobs), is_greedy=all(map(float.__ge__, logprobs, likeliest)))


async def _generate(server: Server, request: TaskRequest) -> TaskReply:
    settings = {"max_tokens": request.max_tokens, "skip_special_tokens": False}
    # Without these, a server takes its defaults from the model's generation_config.json.
    settings |= {"repetition_penalty": 1, "top_p": 1, "top_k": 0}
    settings |= request.sampling.model_dump() if request.sampling else {}
    optional = settings | ({"stop": request.stop} if request.stop else {})
    reply = await server.post(COMPLETIONS, {"prompt": request.token_ids}, Route(), optional)
    if reply.withheld:
        raise RefusedError(f"The server kept an answer back: {reply.withheld!r:.60}.")
    return TaskReply(text=reply.answer.text)
