"""A scripted server with a real model behind it, which spells tokens as other servers do."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}


def _as_text_or(fragment):
    """A spelling that writes whole characters as text, and other bytes with `fragment`."""

    def spell(raw):
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return fragment(raw)

    return spell


SPELLINGS = {
    "replacement": _as_text_or(lambda raw: raw.decode(errors="replace")),
    "latin-1": _as_text_or(lambda raw: raw.decode("latin-1")),
    "escaped": _as_text_or(lambda raw: "bytes:" + raw.decode("ascii", "backslashreplace")),
    "pieces": lambda raw: "".join(bytes_to_unicode()[byte] for byte in raw),
}


@dataclass
class ModelServer:
    """A request handler for the `server` fixture. Its tokenizer must be a byte-level one."""

    model: torch.nn.Module
    tokenizer: object
    # A key of SPELLINGS, or "ids".
    spelling: str = "ids"
    gives_bytes: bool = False
    # "prompt_logprobs", "echo", or None.
    scoring: str | None = "prompt_logprobs"
    chat_logprobs: bool = True
    gives_logits: bool = False
    # The chat route's model, by the number of tokens that it has written.
    chat_model: Callable[[int], torch.nn.Module] | None = None
    # The chat route's sampler, given the same number. None ends the answer with no stop token.
    choose: Callable[[torch.Tensor, int], int | None] = lambda logits, _: int(logits.argmax())
    refuses: str | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, request):
        if self.refuses in request:
            return 200, {"error": {"code": 400, "message": f"Unsupported: {self.refuses}"}}
        with self._lock, torch.inference_mode():
            return self._reply(request)

    def _reply(self, request):
        is_chat = "messages" in request
        if is_chat:
            prompt = self.tokenizer.apply_chat_template(
                request["messages"], tools=request.get("tools"), add_generation_prompt=True
            )["input_ids"]
        else:
            prompt = request["prompt"]
            prompt = self.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
        generated, rows, reason = self._generate(prompt, request["max_tokens"], is_chat)
        text = self.tokenizer.decode(generated, skip_special_tokens=True)
        choice = {"message": {"content": text}} if is_chat else {"text": text}
        top = request.get("top_logprobs" if is_chat else "logprobs") or 0
        if is_chat and request.get("logprobs") and self.chat_logprobs:
            entries = [self._entry(*step, top) for step in zip(generated, rows, strict=True)]
            choice["logprobs"] = {"content": entries}
        elif not is_chat and "logprobs" in request:
            steps = list(zip(generated, rows, strict=True))
            if request.get("echo") and self.scoring == "echo":
                steps = [*zip(prompt, [None, *self._prompt_rows(prompt)], strict=False), *steps]
            choice["logprobs"] = self._columns(steps, top)
        if (count := request.get("prompt_logprobs")) and self.scoring == "prompt_logprobs":
            choice["prompt_logprobs"] = [None] + [
                {str(n): {"logprob": float(row[n])} for n in [token, *_top_ids(row, count)]}
                for token, row in zip(prompt[1:], self._prompt_rows(prompt), strict=False)
            ]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(generated)}
        return 200, {"choices": [choice | {"finish_reason": reason}], "usage": usage}

    def _generate(self, prompt, limit, is_chat):
        generated, rows = [], []
        for count in range(limit):
            model = self.chat_model(count) if is_chat and self.chat_model else self.model
            logits = _logits(model, (*prompt, *generated), 1)[0]
            if (token := self.choose(logits, count) if is_chat else int(logits.argmax())) is None:
                return generated, rows, "stop"
            generated.append(token)
            rows.append(self._values(logits))
            if token == self.tokenizer.eos_token_id:
                return generated, rows, "stop"
        return generated, rows, "length"

    def _prompt_rows(self, prompt):
        return self._values(_logits(self.model, tuple(prompt), len(prompt)))

    def _values(self, logits):
        return logits if self.gives_logits else logits.log_softmax(-1)

    def _entry(self, token, row, top):
        def entry(token_id):
            text = self._spelled(token_id)
            raw = self._bytes(token_id) if self.gives_bytes else text.encode()
            value = float(row[token_id])
            value = None if math.isnan(value) else value
            return {"token": text, "bytes": list(raw), "logprob": value}

        return entry(token) | {"top_logprobs": list(map(entry, _top_ids(row, top)))}

    def _columns(self, steps, top):
        """/completions' logprobs. Of tokens that are spelled alike, the least likely is kept."""
        return {
            "tokens": [self._spelled(token) for token, _ in steps],
            "token_logprobs": [None if row is None else float(row[n]) for n, row in steps],
            "top_logprobs": [
                None
                if row is None
                else {self._spelled(n): float(row[n]) for n in _top_ids(row, top)}
                for _, row in steps
            ],
        }

    def _spelled(self, token_id):
        if self.spelling == "ids":
            return f"token_id:{token_id}"
        return SPELLINGS[self.spelling](self._bytes(token_id))

    def _bytes(self, token_id):
        return bytes(_BYTE_OF[char] for char in self.tokenizer.convert_ids_to_tokens(token_id))


@lru_cache(maxsize=2048)
def _logits(model, token_ids, last):
    """The last `last` positions' logits, cached because most requests recur in every test."""
    return model(torch.tensor([token_ids]), logits_to_keep=last, use_cache=False).logits[0].float()


def _top_ids(row, count):
    return row.topk(count).indices.tolist()
