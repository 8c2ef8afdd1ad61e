"""Loading a tokenizer, and whether an encoded prompt fits the context."""

from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._prompts.rows import Prompt


def load_tokenizer(source: str, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # As in vLLM, which has a class of its own for Mistral's format.
    return AutoTokenizer.from_pretrained(
        source, trust_remote_code=trust_remote_code, mistral_format=False
    )


def require_room(prompt: Prompt, length: int, new_tokens: int, context: int | None) -> None:
    """Refuse a prompt of `length` tokens that does not fit the context with its answer."""
    # Scoring a sequence makes the engine write one more token.
    if context is not None and length + new_tokens + 1 > context:
        answer = f" and {new_tokens:,} for its answer" if new_tokens else ""
        raise QuantcheckError(
            f"{prompt.origin} needs {length + 1:,} tokens{answer}, but the context is {context:,}. "
            "Shorten it, lower --max-new-tokens, or raise --max-model-len."
        )
