"""What a server offers, found by asking it. A fault is left for the questions that follow."""

import math
import re
from dataclasses import replace
from typing import Any

from quantcheck._engines.server.client import CHAT, PLAIN, Route, Server
from quantcheck._engines.server.http import RefusedError, ServerFailedError
from quantcheck._engines.server.logprobs import well_formed
from quantcheck._engines.server.replies import Reply
from quantcheck._errors import QuantcheckError
from quantcheck._prompts.messages import picture_part
from quantcheck._prompts.pictures import encoded
from quantcheck._schema.report import Scoring

# vLLM's default limit, and that of OpenAI's older route. With fewer, KL can't be estimated.
_TOP_TOKENS = (20, 5)
_QUESTION = "Count to ten."
# llama-server refuses a picture with a status of 500.
_UNSUPPORTED = re.compile(r"(not |un)support", re.IGNORECASE)


def introduce(server: Server, model: str | None) -> None:
    """Settle which model is asked and by which routes, unless the server is down."""
    listed = server.one(server.get, "/models") if model is None else server.glance("/models")
    if server.is_down:
        return
    cards = well_formed(_field(listed, "data"), list[dict[str, Any]]) or []
    card = next((it for it in cards if model in (None, it.get("id"))), {})
    if not isinstance(name := model or card.get("id"), str):
        raise QuantcheckError(f"{server.url} lists no model. Name one with --model.")
    server.model, server.context = server.clean(name), well_formed(card.get("max_model_len"), int)
    version = _field(server.glance("/version", at_root=True), "version")
    for path in (CHAT, PLAIN):
        if found := _route(server, path):
            server.routes[path], reply = found
            version = version or reply.fingerprint
    said = {"version": version, "root": card.get("root")}
    server.note(**{key: server.clean(it)[:500] for key, it in said.items() if isinstance(it, str)})


def best_scoring(server: Server, token_ids: list[int]) -> Scoring | None:
    """How it will give its logprobs for a text. `token_ids` are a few that it should take."""
    if server.top(PLAIN):
        for method in ("prompt_logprobs", "echo"):
            steps = server.trial(server.score, token_ids, method)
            if isinstance(steps, list) and len(steps) == len(token_ids) and steps[-1].top:
                return method
    return "generated" if server.top(server.chat_path) else None


def most_pictures(server: Server) -> float:
    """In one prompt."""
    from quantcheck._prompts.drawings import shapes

    def failure(count: int) -> Exception | None:
        content = [*[picture_part(encoded(shapes()))] * count, {"type": "text", "text": "Hello."}]
        found = server.trial(server.post, CHAT, {"messages": _asking(content)}, Route())
        return found if isinstance(found, Exception) else None

    if (error := failure(1)) is None:
        return 1 if isinstance(failure(2), RefusedError) else math.inf
    if not isinstance(error, ServerFailedError) or _UNSUPPORTED.search(str(error)):
        return 0
    # It failed on the picture, unless it fails without one too.
    return 0 if failure(0) else 1


def _route(server: Server, path: str) -> tuple[Route, Reply] | None:
    asked = {"messages": _asking(_QUESTION)} if path == CHAT else {"prompt": _QUESTION}
    wanted = [Route(top, extras) for extras in (True, False) for top in _TOP_TOKENS]
    for route in (*wanted, Route()):
        if isinstance(reply := server.trial(server.post, path, asked, route), Reply):
            is_given = any(len(it.top) >= _TOP_TOKENS[-1] for it in reply.steps)
            return route if is_given else replace(route, top=0), reply
    return None


def _asking(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def _field(reply: Any, key: str) -> Any:
    return reply.get(key) if isinstance(reply, dict) else None
