"""Prompts into token ids, with a model's own tokenizer and chat template."""

import re
from datetime import datetime
from typing import Any

from quantcheck._errors import QuantcheckError, describe
from quantcheck._prompts.messages import for_template
from quantcheck._prompts.rows import Prompt

# Some templates print today's date. A fixed one keeps a recording valid tomorrow.
_TEMPLATE_DATE = datetime(2026, 1, 15, 12)


def load_tokenizer(source: str, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # As in vLLM, which has a class of its own for Mistral's format.
    return AutoTokenizer.from_pretrained(
        source, trust_remote_code=trust_remote_code, mistral_format=False
    )


def encode(prompt: Prompt, tokenizer: Any, date: datetime = _TEMPLATE_DATE) -> list[int]:
    if prompt.token_ids is not None:
        return prompt.token_ids
    if prompt.messages is None:
        return list(tokenizer(prompt.text, verbose=False)["input_ids"])
    if tokenizer.chat_template is None:
        return list(tokenizer(prompt.as_text, verbose=False)["input_ids"])
    text = rendered(prompt, tokenizer, date=date)
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def encode_to_fit(
    prompt: Prompt, tokenizer: Any, *, context: int | None, new_tokens: int, vocabulary: int | None
) -> list[int]:
    """Token ids that the model can take, or an error that names the prompt."""
    try:
        ids = encode(prompt, tokenizer)
        _require_template_to_read(prompt, tokenizer)
    except Exception as error:  # A template can raise anything.
        raise QuantcheckError(f"{prompt.origin}: can't be encoded: {describe(error)}") from None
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


def require_room(prompt: Prompt, length: int, new_tokens: int, context: int | None) -> None:
    # Scoring a sequence makes the engine write one more token.
    if context is not None and length + new_tokens + 1 > context:
        answer = f" and {new_tokens:,} for its answer" if new_tokens else ""
        raise QuantcheckError(
            f"{prompt.origin} needs {length + 1:,} tokens{answer}, but the context is {context:,}. "
            "Shorten it, lower --max-new-tokens, or raise --max-model-len."
        )


def _require_template_to_read(prompt: Prompt, tokenizer: Any) -> None:
    """A template drops what it doesn't know, and the run would pass without having tested it."""
    template = str(tokenizer.chat_template or "")
    for name in prompt.chat_template_kwargs or ():
        if not re.search(rf"\b{re.escape(name)}\b", template):
            raise QuantcheckError(
                f"the model's chat template does not read {name}. Correct or remove it in "
                "--chat-template-kwargs."
            )
    if prompt.tools:
        without = prompt.model_copy(update={"tools": None})
        if encode(prompt, tokenizer) == encode(without, tokenizer):
            raise QuantcheckError("it has tools, and the model's chat template ignores them.")


def rendered(
    prompt: Prompt, tokenizer: Any, template: str | None = None, date: datetime = _TEMPLATE_DATE
) -> str:
    text = tokenizer.apply_chat_template(
        [for_template(message) for message in prompt.messages or ()],
        tools=prompt.tools,
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
        strftime_now=date.strftime,
        **prompt.chat_template_kwargs or {},
    )
    return str(text)
