"""Encoding prompts into token ids, as a server would."""

import re
from abc import ABC, abstractmethod
from datetime import datetime
from typing import Any, NamedTuple

from quantcheck._errors import QuantcheckError
from quantcheck._prompts.encode import require_room
from quantcheck._prompts.rows import Prompt

# Some templates print today's date. A fixed one keeps a recording valid tomorrow.
TEMPLATE_DATE = datetime(2026, 1, 15, 12)


class ChatRefusedError(Exception):
    """The chat template or renderer rejects this chat, as a server would with status 400."""


class Parsed(NamedTuple):
    """An answer as a server's parsers would hand it over."""

    text: str
    # How many tool calls were taken out of it. None if no parser looked for any.
    calls: int | None


class Encoder(ABC):
    """A model's tokenizer, and its way of rendering chats.

    Every method raises UnmeasurableError where a chat can't be rendered here as vLLM renders it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # The parsers that `parse` runs, by the flag that names each.
        self.parsers: dict[str, str] = {}

    @property
    @abstractmethod
    def is_base_model(self) -> bool:
        """Whether the model has no chat template, and none that vLLM would supply."""

    @abstractmethod
    def template(self, prompt: Prompt) -> str | None:
        """The Jinja template for this chat. None if there is none, or if code renders it."""

    @abstractmethod
    def _render(self, prompt: Prompt, date: datetime) -> list[int]:
        """The token ids of a chat, for a model that is no base model."""

    def encode(self, prompt: Prompt, date: datetime = TEMPLATE_DATE) -> list[int]:
        """A prompt's token ids. Raises ChatRefusedError."""
        if prompt.token_ids is not None:
            return prompt.token_ids
        if prompt.messages is not None and not self.is_base_model:
            return self._render(prompt, date)
        return self._encode_text(prompt.as_text if prompt.messages else prompt.text or "")

    def parse(self, prompt: Prompt, prompt_ids: list[int], answer_ids: list[int]) -> Parsed | None:
        """Read an answer with the parsers that the flags name. None if they name none."""
        return None

    def _encode_text(self, text: str) -> list[int]:
        return list(self.tokenizer(text, verbose=False)["input_ids"])

    def try_encode(self, prompt: Prompt, date: datetime = TEMPLATE_DATE) -> list[int] | None:
        """A prompt's token ids, or None for a chat that the template refuses."""
        try:
            return self.encode(prompt, date)
        except ChatRefusedError:
            return None

    def encode_to_fit(
        self, prompt: Prompt, *, context: int | None, new_tokens: int, vocabulary: int | None
    ) -> list[int]:
        """Token ids that the model can take, or an error that names the prompt."""
        try:
            ids = self.encode(prompt)
            self._require_read(prompt, ids)
        except ChatRefusedError as error:
            raise QuantcheckError(f"{prompt.origin}: can't be encoded: {error}") from None
        if prompt.messages is None:
            new_tokens = 0
            if prompt.cut_to is not None:
                ids = ids[: min(prompt.cut_to, context - 1 if context else len(ids))]
            if len(ids) < 2:
                raise QuantcheckError(f"{prompt.origin}: scoring needs at least two tokens.")
        if vocabulary is not None and max(ids, default=0) >= vocabulary:
            raise QuantcheckError(
                f"{prompt.origin}: token id {max(ids)} is outside the vocabulary of {vocabulary:,}."
            )
        require_room(prompt, len(ids), new_tokens, context)
        return ids

    def _require_read(self, prompt: Prompt, ids: list[int]) -> None:
        """Refuse template arguments and tools that the chat template ignores.

        A template drops what it doesn't know, and the run would pass without testing it.
        """
        for name in prompt.chat_template_kwargs or ():
            if not self._reads(name, prompt, ids):
                raise ChatRefusedError(
                    f"the model's chat template does not read {name}. Correct or remove it in "
                    "--chat-template-kwargs."
                )
        if prompt.tools and ids == self.try_encode(prompt.model_copy(update={"tools": None})):
            raise ChatRefusedError("it has tools, and the model's chat template ignores them.")

    def _reads(self, name: str, prompt: Prompt, ids: list[int]) -> bool:
        """Whether the chat template or renderer reads the argument `name`."""
        if template := self.template(prompt):
            return bool(re.search(rf"\b{re.escape(name)}\b", template))
        # With no template to search, some other value must change the prompt.
        for value in (None, True, False, "low"):
            kwargs = (prompt.chat_template_kwargs or {}) | {name: value}
            other = prompt.model_copy(update={"chat_template_kwargs": kwargs})
            if self.try_encode(other) != ids:
                return True
        return False
