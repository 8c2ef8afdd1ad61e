"""A soak's requests. Each is drawn from its number alone, so none has to be kept."""

import random
from dataclasses import dataclass

from quantcheck._checks.generation.answers import is_garbage
from quantcheck._checks.steps import ServerRun
from quantcheck._checks.streaming.records import StreamRecord
from quantcheck._engines.openai.client import STREAM_USAGE, response_format
from quantcheck._engines.openai.fields import Body
from quantcheck._engines.openai.long_texts import WORDS_PER_TOKEN
from quantcheck._options.presets import SAMPLING_TEMPERATURE
from quantcheck._prompts.long_document import long_document
from quantcheck._prompts.rows import Prompt

# The shares of the requests that are streamed and sampled, and of the streams that are cancelled.
_STREAMED, _SAMPLED, _CANCELLED = 0.5, 0.5, 0.2
_CANCELLED_AFTER = range(4, 13)
# The shares that start with a text which others share, and with one of their own.
_SHARED_PREFIX, _OWN_PREFIX = 0.5, 0.1
# The texts' lengths, as shares of the preset's longest prompt.
_PREFIX_LENGTHS = (1 / 8, 1 / 4, 1 / 2, 1)


@dataclass(frozen=True, slots=True)
class Request:
    number: int
    prompt: Prompt
    # Its other fields: those that it needs, and those that a server may refuse.
    required: Body
    optional: Body
    # A stream is cancelled after this many chunks.
    chunks: int | None = None


class Plan:
    """The traffic for one server: the run's own prompts, where they were answered sanely."""

    def __init__(self, run: ServerRun) -> None:
        server, self._preset = run.server, run.preset
        answers = server.seen.answers
        spoiled = {
            answer.prompt
            for answer in answers
            if (prompt := run.prompts[answer.prompt]) and is_garbage(answer, prompt.preview)
        }
        answered = {answer.prompt for answer in answers}
        asked = [run.prompts[index] for index in sorted((answered - spoiled) or answered)]
        # A model may write garbage now and then in a script that it hardly knows.
        self.prompts = [
            prompt
            for prompt in asked
            if prompt and (prompt.preview.isascii() or not prompt.is_builtin)
        ]
        self._streams = server.seen.of(StreamRecord).refusal is None
        self._has_logprobs = not server.seen.refused_logprobs
        self._server = server
        longest = min(self._preset.longest_prompt, (server.context or 2**30) // 2)
        self._texts = [
            long_document(int(WORDS_PER_TOKEN * share * longest)) for share in _PREFIX_LENGTHS
        ]

    def request(self, number: int, *, with_prefix: bool = True) -> Request:
        draw, most = random.Random(number), self._preset.max_new_tokens
        prompt, text, start = draw.choice(self.prompts), draw.choice(self._texts), draw.random()
        if with_prefix and start < _SHARED_PREFIX + _OWN_PREFIX:
            name = len(text) if start < _SHARED_PREFIX else f"{number}, copy {number}"
            prompt = _after(f"For reference, file {name}:\n{text}\nEnd of the file.\n\n", prompt)
        is_streamed = draw.random() < _STREAMED and self._streams
        is_cancelled = draw.random() < _CANCELLED and is_streamed
        required: Body = {"stream": True} if is_streamed else {}
        # Logprobs show NaN, but most clients ask for none.
        if self._has_logprobs and not is_streamed:
            is_chat = "messages" in self._server.request_for(prompt)[1]
            required["logprobs"] = True if is_chat else 0
        optional = {
            "max_tokens": draw.randint((most + 1) // 2, most),
            "temperature": SAMPLING_TEMPERATURE if draw.random() < _SAMPLED else 0,
            # Clients seldom send a seed, and vLLM samples in another way for one that does.
            "seed": None,
            "user": f"soak-{number}",
            **response_format(prompt),
            **(STREAM_USAGE if is_streamed else {}),
        }
        chunks = draw.choice(_CANCELLED_AFTER) if is_cancelled else None
        return Request(number, prompt, required, optional, chunks)


def _after(prefix: str, prompt: Prompt) -> Prompt:
    """The prompt with a text before it. Some templates have no system role, so none is added."""
    if prompt.text:
        return prompt.model_copy(update={"text": prefix + prompt.text})
    if not (prompt.messages and isinstance(prompt.messages[0]["content"], str)):
        return prompt
    first, *rest = prompt.messages
    messages = [first | {"content": prefix + first["content"]}, *rest]
    return prompt.model_copy(update={"messages": messages})
