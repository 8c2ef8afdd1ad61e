"""A prompt, in any of its four forms."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, require_shallow
from quantcheck._prompts.images import Folders
from quantcheck._prompts.messages import (
    message_images,
    message_text,
    parse_messages,
    parse_tools,
    plain_key,
    plain_keys,
    unpacked,
)
from quantcheck._wording import did_you_mean

FORMS = ("text", "token_ids", "prompt", "messages")
# The columns that are read without being named, each with its form.
COLUMNS = {form: form for form in FORMS} | {"conversations": "messages", "conversation": "messages"}
# A conversation in a table's cell. pandas writes one in Python's quotes, which is then refused.
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
# The kind of every prompt that has an image.
IMAGE = "image"
# How the kinds of the traffic prompts in other scripts start.
SCRIPT = "script-"
# The most bytes in one line or row.
LARGEST_ROW = 16 * MB
# A row's origin, for error messages, and its content.
Row = tuple[str, Any]


class Traffic(BaseModel):
    """What one of the built-in traffic prompts asks of its answer."""

    model_config = ConfigDict(frozen=True)

    # How many tool calls.
    calls: int = 0
    # A word that is only in a tool's result.
    quote: str | None = None
    json_schema: dict[str, Any] | None = None
    # A model that thinks is left to finish.
    reasons: bool = False


class Prompt(BaseModel):
    """One prompt. `text` and `token_ids` are scored as they stand, and `messages` answered."""

    model_config = ConfigDict(frozen=True)

    # Where the prompt came from, for error messages.
    origin: str = ""
    kind: str
    text: str | None = None
    token_ids: list[Annotated[int, Field(strict=True, ge=0)]] | None = None
    messages: list[dict[str, Any]] | None = None
    # These two go to the chat template with `messages`.
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    # A built-in prompt is cut to this length and to the context. A user's is never cut.
    cut_to: int | None = None
    # Only the built-in traffic prompts have it. They stay out of mean KL.
    traffic: Traffic | None = None
    # The row's `image` column and its folders, unread until the model is known to take images.
    image_column: Any = Field(None, exclude=True, repr=False)

    @property
    def images(self) -> list[str]:
        """The `data:` URL of each image, in order."""
        return [url for message in self.messages or () for url in message_images(message)]

    @property
    def digest(self) -> str:
        """A hash that is equal for prompts that ask the same thing, wherever they came from."""
        asked = self.model_dump(mode="json", exclude={"origin", "kind"}, exclude_none=True)
        # The cut goes by the machine's memory, and can't reach a text of fewer bytes.
        if len((self.text or "").encode()) < (self.cut_to or 0):
            del asked["cut_to"]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def is_builtin(self) -> bool:
        """Whether the prompt comes with quantcheck. Recordings store that only as `cut_to`."""
        return self.cut_to is not None

    @property
    def is_known_prose(self) -> bool:
        """Whether the prompt is built-in prose, on which a healthy perplexity is known."""
        return self.kind == "prose" and self.is_builtin

    @property
    def is_script(self) -> bool:
        """Whether the prompt is one of the traffic prompts in a script other than Latin."""
        return self.traffic is not None and self.kind.startswith(SCRIPT)

    @property
    def as_text(self) -> str:
        """The chat as text for a base model to continue.

        It never ends in white space: tokenizers attach that to the next word, so a model that has
        seen it as a token of its own goes on with more white space.
        """
        messages = self.messages or []
        if len(messages) == 1 and not self.is_builtin:
            return message_text(messages[0]).rstrip()
        turns = (f"{turn['role'].title()}: {message_text(turn)}\n" for turn in messages)
        return "".join(turns) + "Assistant:"

    @property
    def preview(self) -> str:
        """The start of the text or of the last message, for a report."""
        if self.messages is not None:
            return message_text(self.messages[-1])[:500]
        return (self.text or f"{len(self.token_ids or ())} token ids")[:500]


def parse_row(
    row: Any,
    origin: str,
    column: str | None = None,
    template_kwargs: dict[str, Any] | None = None,
    folders: Folders = (),
) -> Prompt:
    """Turn a row of any source into a Prompt. Unknown keys are ignored."""
    require_shallow(row, origin)
    if _size(row) > LARGEST_ROW:
        raise QuantcheckError(f"{origin}: the row is over the limit of {LARGEST_ROW // MB} MB.")
    if isinstance(row, str | list):
        row = {column or ("prompt" if isinstance(row, str) else _form_of(row)): row}
    if not isinstance(row, dict):
        raise QuantcheckError(f'{origin}: a row is an object, such as {{"prompt": "Hello"}}.')
    keys, row = list(map(plain_key, row)), plain_keys(row)
    if isinstance(row.get("body"), dict) and "custom_id" in row:
        # A line of an OpenAI batch file.
        row = plain_keys(row["body"])
        keys = list(row)
    name = _column(row, keys, column, origin)
    value = row.get(name)
    if _is_blank(value):
        raise QuantcheckError(f"{origin}: {name} is empty.")
    form = COLUMNS.get(name) or _form_of(value)
    if form == "prompt" and _form_of(value) == "messages":
        form = "messages"
    if form in ("prompt", "messages"):
        fields = _conversation(form, value, row, origin, template_kwargs or {}, folders)
    else:
        fields = {form: value if form == "text" else unpacked(value, form, origin)}
    kind = str(row.get("kind", "")).strip() or ("chat" if "messages" in fields else "text")
    cells = (row[key] for key in ("image", "images") if not _is_blank(row.get(key)))
    if "messages" in fields and (cell := next(cells, None)) is not None:
        fields["image_column"] = cell, folders
    try:
        prompt = Prompt(origin=origin, kind=kind, **fields)
        prompt.model_dump_json()
    except ValidationError as error:
        problem = error.errors()[0]
        raise QuantcheckError(f"{origin}: {problem['loc'][0]}: {problem['msg']}.") from None
    except ValueError:
        raise QuantcheckError(f"{origin}: {form} holds something that is not text.") from None
    return prompt.model_copy(update={"kind": IMAGE}) if prompt.images else prompt


def no_such_column(origin: str, column: str | None, found: Iterable[str]) -> QuantcheckError:
    names = [name for name in found if name]
    listed = ", ".join(name[:40] for name in names[:20]) or "no keys"
    if column is None:
        return QuantcheckError(
            f"{origin}: a row needs one of {', '.join(FORMS)}; this has {listed}. "
            "Name another column with --prompts-column."
        )
    hint = did_you_mean(plain_key(column), names)
    return QuantcheckError(f"{origin}: there is no column {column}; this has {listed}.{hint}")


def _size(value: Any) -> int:
    """About the bytes of a row as JSON. An image given as bytes has a limit of its own."""
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, dict):
        return sum(_size(key) + _size(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return sum(map(_size, value)) + len(value)
    if isinstance(value, int | float):
        return len(f"{value:.18g}") if abs(value) < 2**64 else 20
    return _size(value.tolist()) if hasattr(value, "tolist") else 0


def _column(row: dict[str, Any], keys: list[str], column: str | None, origin: str) -> str:
    """The name of the one column that holds the row's prompt."""
    wanted = COLUMNS if column is None else [plain_key(column)]
    present = [name for name in wanted if name in keys]
    if not present:
        raise no_such_column(origin, column, keys)
    filled = [name for name in present if not _is_blank(row.get(name))] or present[:1]
    if len(filled) > 1:
        raise QuantcheckError(
            f"{origin}: this has {' and '.join(filled)}. Choose one with --prompts-column."
        )
    if keys.count(filled[0]) > 1:
        raise QuantcheckError(f"{origin}: two columns are named {filled[0]}.")
    return filled[0]


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value)


def _form_of(value: Any) -> str:
    """Which of the `FORMS` a value looks like, where its column's name does not say."""
    if not isinstance(value, list):
        return "messages" if isinstance(value, str) and _MESSAGES.match(value) else "prompt"
    if all(isinstance(item, int) for item in value):
        return "token_ids"
    return "messages" if any(isinstance(item, dict) for item in value) else "prompt"


def _conversation(
    form: str,
    value: Any,
    row: dict[str, Any],
    origin: str,
    template_kwargs: dict[str, Any],
    folders: Folders,
) -> dict[str, Any]:
    """The fields of a chat Prompt: its messages, tools and template arguments."""
    if form == "messages":
        messages = parse_messages(unpacked(value, form, origin), origin, folders)
    elif isinstance(value, str):
        messages = [{"role": "user", "content": value}]
    else:
        raise QuantcheckError(f"{origin}: prompt must be a string.")
    system = row.get("system")
    if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = unpacked(row.get("tools") or row.get("functions") or [], "tools", origin)
    row_kwargs = unpacked(row.get("chat_template_kwargs") or {}, "chat_template_kwargs", origin)
    if not isinstance(row_kwargs, dict):
        raise QuantcheckError(f"{origin}: chat_template_kwargs must be an object.")
    return {
        "messages": messages,
        "tools": parse_tools(tools or [], origin) or None,
        "chat_template_kwargs": template_kwargs | row_kwargs or None,
    }
