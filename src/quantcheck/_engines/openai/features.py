"""What a server supports, found by asking it. A fault is left for the checks that follow."""

import math
import re
from typing import Any

from quantcheck._engines.openai.client import CHAT, COMPLETIONS, Route, Server, cold
from quantcheck._engines.openai.http import RefusedError, ServerFailedError, without_surrogates
from quantcheck._engines.openai.logprobs import well_formed
from quantcheck._engines.openai.replies import Reply
from quantcheck._errors import QuantcheckError
from quantcheck._prompts.images import encoded
from quantcheck._prompts.messages import image_part
from quantcheck._schema.report import Scoring

# vLLM's default limit, and that of OpenAI's older route. With fewer, KL can't be estimated.
_TOP_TOKENS = (20, 5)
_QUESTION = "Count to ten."
# Enough to show what its logprobs are like, though it may be sure of a token or two.
_PROBE_TOKENS = 4
# Some servers refuse an image, tools, or a chat with a base model, with a status of 500.
_UNSUPPORTED = re.compile(r"(not |un)support|chat.template|--jinja", re.IGNORECASE)


def discover_routes(server: Server, model: str | None) -> None:
    """Settle which model is asked and by which routes, unless the server is down."""
    listed = server.one(server.get, "/models") if model is None else server.try_get("/models")
    if server.is_down:
        return
    cards = well_formed(_field(listed, "data"), list[dict[str, Any]]) or []
    card = next((card for card in cards if model in (None, card.get("id"))), {})
    if not isinstance(name := model or card.get("id"), str):
        raise QuantcheckError(f"{server.url} lists no model. Name one with --model.")
    server.model = without_surrogates(name)
    server.context = well_formed(card.get("max_model_len"), int)
    version = _field(server.try_get("/version", at_root=True), "version")
    for path in (CHAT, COMPLETIONS):
        route, reply = _route(server, path)
        if isinstance(reply, Reply):
            server.routes[path], version = route, version or reply.fingerprint
        elif path == CHAT and is_fault(reply):
            # The route is there, and broken. The other must not take its place.
            server.routes[path] = route
    facts = {"version": version, "root": card.get("root")}
    server.note(
        **{key: server.shown(value)[:500] for key, value in facts.items() if isinstance(value, str)}
    )


def best_scoring(server: Server, token_ids: list[int]) -> Scoring | None:
    """The best way to get the server's logprobs for a text, tried on these few `token_ids`."""
    if server.top(COMPLETIONS):
        for method in ("prompt_logprobs", "echo"):
            steps = server.trial(server.score, token_ids, method)
            if isinstance(steps, list) and steps:
                return method
    return "generated" if server.top(server.chat_path) else None


def max_images(server: Server) -> float:
    """How many images the server takes in one prompt: 0, 1 or any number."""
    from quantcheck._prompts.builtin_images import shapes

    def failure(count: int) -> Exception | None:
        content = [*[image_part(encoded(shapes()))] * count, {"type": "text", "text": "Hello."}]
        found = server.trial(server.post, CHAT, {"messages": _user_turn(content)}, Route())
        return found if isinstance(found, Exception) else None

    if (error := failure(1)) is None:
        return 1 if isinstance(failure(2), RefusedError) else math.inf
    if not is_fault(error):
        return 0
    # The server failed on the image, unless it fails without one too.
    return 0 if failure(0) else 1


def _route(server: Server, path: str) -> tuple[Route, Reply | Exception | None]:
    """What a route gives, and its reply to a first request or the error."""
    asked = {"messages": _user_turn(_QUESTION)} if path == CHAT else {"prompt": _QUESTION}
    optional = {"max_tokens": _PROBE_TOKENS} | cold()
    for top in (*_TOP_TOKENS, 0):
        reply = server.trial(server.post, path, asked, Route(top), optional, True)
        if isinstance(reply, Reply):
            steps = reply.steps
            is_given = any(step.listed >= _TOP_TOKENS[-1] and len(step.top) > 1 for step in steps)
            gives_logits = any(step.is_from_logits for step in steps)
            return Route(top if is_given else 0, gives_logits), reply
    return Route(), reply


def is_fault(error: Exception | None) -> bool:
    """Whether a trial's error is the server's own failure, and no refusal."""
    return isinstance(error, ServerFailedError) and not _UNSUPPORTED.search(str(error))


def _user_turn(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def _field(reply: Any, key: str) -> Any:
    return reply.get(key) if isinstance(reply, dict) else None
