"""A prompt, in any of its four forms."""

import hashlib
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from quantcheck._errors import QuantcheckError

FORMS = ("text", "token_ids", "prompt", "messages")
_ROLES = {"human": "user", "gpt": "assistant"}


class Prompt(BaseModel):
    """`text` and `token_ids` are scored as they stand. The reference answers `messages`."""

    model_config = ConfigDict(frozen=True)

    # Where it came from, for error messages.
    origin: str = ""
    kind: str
    text: str | None = None
    token_ids: list[Annotated[int, Field(strict=True, ge=0)]] | None = None
    messages: list[dict[str, Any]] | None = None
    # A built-in prompt is cut to this length and to the context. A user's is never cut.
    cut_to: int | None = None

    @property
    def digest(self) -> str:
        """Equal for prompts that ask the same thing, wherever they came from."""
        asked = self.model_dump_json(exclude={"origin", "kind"}, exclude_none=True)
        return hashlib.sha256(asked.encode()).hexdigest()[:16]

    @property
    def preview(self) -> str:
        if self.messages is not None:
            return message_text(self.messages[-1])[:500]
        return (self.text or f"{len(self.token_ids or ())} token ids")[:500]


def parse_row(row: Any, origin: str) -> Prompt:
    """A row of a prompts file. A bare string is a `prompt`; keys that aren't ours are ignored."""
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise QuantcheckError(f'{origin}: a row is an object, such as {{"prompt": "Hello"}}.')
    row = {key: value for key, value in _plain_keys(row).items() if value is not None}
    forms = [form for form in FORMS if form in row]
    if len(forms) != 1:
        found = " and ".join(forms) or ", ".join(row) or "no keys"
        raise QuantcheckError(
            f"{origin}: a row needs exactly one of {', '.join(FORMS)}; this has {found}."
        )
    form, value = forms[0], row[forms[0]]
    if not (value.strip() if isinstance(value, str) else value):
        raise QuantcheckError(f"{origin}: {form} is empty.")
    if form == "prompt":
        if not isinstance(value, str):
            raise QuantcheckError(f"{origin}: prompt must be a string.")
        form, value = "messages", [{"role": "user", "content": value}]
    elif form == "messages":
        value = _messages(value, origin)
    kind = str(row.get("kind", "chat" if form == "messages" else "text"))
    try:
        prompt = Prompt(origin=origin, kind=kind, **{form: value})
        prompt.model_dump_json()
    except ValidationError as error:
        raise QuantcheckError(f"{origin}: {form}: {error.errors()[0]['msg']}.") from None
    except ValueError:
        raise QuantcheckError(f"{origin}: {form} holds something that is not text.") from None
    return prompt


def message_text(message: dict[str, Any]) -> str:
    return str(message.get("content") or "")


def _plain_keys(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()}


def _messages(value: Any, origin: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise QuantcheckError(f"{origin}: messages must be a list of objects.")
    messages = []
    for message in map(_plain_keys, value):
        if not isinstance(message.get("role"), str) or not {"content", "tool_calls"} & set(message):
            raise QuantcheckError(f"{origin}: every message needs a role and content.")
        role = message["role"].strip().lower()
        content = _content(message.get("content"), origin)
        messages.append(message | {"role": _ROLES.get(role, role), "content": content})
    # The reference writes the last answer, so one that came with the row makes way for it.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise QuantcheckError(f"{origin}: messages has nothing for the model to answer.")
    return messages


def _content(content: Any, origin: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise QuantcheckError(f"{origin}: a message's content must be text.")
