"""A scripted server that calls tools, reasons, recalls and streams. A word is a token to it."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import quantcheck
from quantcheck._prompts.passphrases import PASSPHRASES

PROSE = "Rivers run to the sea, même en été, because water seeks the lowest ground it can reach."
_WORDS = re.findall(r"\w+", "so if the pen costs more then we check that sum again and try one day")
_SAMPLES = {"string": "Lima", "integer": 2, "number": 2.5}


class Events(list):
    """The chunks of a streamed reply."""


def thoughts(words, seed=0):
    """Text that never repeats, as healthy reasoning does not."""
    draw = random.Random(seed)
    return " ".join(f"{draw.choice(_WORDS)}{draw.randrange(999)}" for _ in range(words))


def smoke(url, preset="quick", **keywords):
    return quantcheck.smoke(url, preset=preset, progress=False, **keywords)


def outcome(report):
    return report.verdict, [one.code for one in report.findings if one.severity != "info"]


@dataclass
class AgentServer:
    """A request handler for the `server` fixture."""

    # Its reasoning for a request, if it thinks.
    think: Callable[[dict], str] | None = None
    # Changes the message, or a stream's list of deltas.
    change: Callable[[dict, dict], dict] = lambda message, _: message
    change_deltas: Callable[[list, dict], list] = lambda deltas, _: deltas
    # Its template leaves out the tools' results.
    drops_results: bool = False
    # How far back it can recall, and the most that it takes.
    window: int = 10**6
    context: int = 10**6

    def __post_init__(self):
        self.requests = []

    def __call__(self, request):
        self.requests.append(request)
        prompt = self._rendered(request)
        if len(prompt.split()) + request["max_tokens"] > self.context:
            return 400, {"error": {"message": "That is over the context."}}
        message, finish, count = self._answer(request, prompt)
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
        if not request.get("stream"):
            return 200, {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}
        deltas = self.change_deltas(list(_deltas(message)), request)
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        return 200, Events([*chunks, {"choices": [{"finish_reason": finish}], "usage": usage}])

    def _rendered(self, request):
        turns = [
            turn["content"]
            for turn in request.get("messages", ())
            if turn["role"] != "tool" or not self.drops_results
        ]
        return " ".join(map(str, [*turns, request.get("prompt", ""), request.get("tools") or ""]))

    def _answer(self, request, prompt):
        reasoning = self.think(request).split() if self.think and "messages" in request else []
        if len(reasoning) >= request["max_tokens"]:
            cut = " ".join(reasoning[: request["max_tokens"]])
            return {"reasoning": cut, "content": None}, "length", request["max_tokens"]
        message = {"reasoning": " ".join(reasoning), "content": self._recalled(prompt) or PROSE}
        if request.get("tools") and request["messages"][-1]["role"] == "user":
            message |= {"content": None, "tool_calls": [{"function": _call(request["tools"][0])}]}
        message = self.change(message, request)
        return message, "stop", len(reasoning) + len((message["content"] or PROSE).split())

    def _recalled(self, prompt):
        phrase = next((one for one in PASSPHRASES if prompt.strip().endswith(one.cue)), None)
        return phrase and len(prompt.split()) <= self.window and phrase.rest


def _call(tool):
    fields = tool["function"]["parameters"]["properties"]
    arguments = {name: _SAMPLES[field["type"]] for name, field in fields.items()}
    return {"name": tool["function"]["name"], "arguments": json.dumps(arguments)}


def _deltas(message):
    for key in ("reasoning", "content"):
        yield from ({key: piece} for piece in re.findall(r"(?s).{1,5}", message.get(key) or ""))
    for index, call in enumerate(message.get("tool_calls", ())):
        name, arguments = call["function"].values()
        for function in (
            {"name": name},
            {"arguments": arguments[:4]},
            {"arguments": arguments[4:]},
        ):
            yield {"tool_calls": [{"index": index, "function": function}]}
