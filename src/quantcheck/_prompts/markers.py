"""How chat models mark their thinking and their tool calls."""

import json
import re
from collections.abc import Iterable
from typing import Any

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
# Each opening marker with its closing one.
THINKING = {
    THINK: END_THINK,
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>": "<channel|>",
}
# DeepSeek's and Kimi's calls: a name, this marker, and the arguments.
ARGUMENTS = ("<｜tool▁sep｜>", "<|tool_call_argument_begin|>")
# A call with no closer runs to the next one, or to the end of the answer.
CALLS = {
    CALL: END_CALL,
    "<｜tool▁call▁begin｜>": "<｜tool▁call▁end｜>",
    "<|tool_call_begin|>": "<|tool_call_end|>",
    "[TOOL_CALLS]": None,
    "<|python_tag|>": None,
}
_ALL = (*THINKING, *THINKING.values(), *CALLS, *filter(None, CALLS.values()), *ARGUMENTS, "[ARGS]")
_ANY = re.compile("|".join(map(re.escape, _ALL)))
_PROMPT_END_TOKENS = 16


def unmarked(text: str) -> str:
    """A text without its thinking and tool-call markers."""
    return _ANY.sub("", text)


def marked(reasoning: str, content: str, calls: Iterable[tuple[Any, str]]) -> str:
    """One text for what a server's parsers split up, with the markers put back.

    Each call is a name and its arguments, which stay as written whether they parse or not.
    """
    written = (
        f'{CALL}{{"name": {json.dumps(name)}, "arguments": {arguments}}}{END_CALL}'
        for name, arguments in calls
    )
    text = "\n".join(filter(None, (content, *written)))
    # A reasoning model's whole output may be in `reasoning`, with no content.
    return THINK + reasoning + (END_THINK + text if text else "") if reasoning else text


def opened_by(tokenizer: Any, prompt_ids: list[int]) -> str:
    """The marker of the thinking block that a template opened at the end of a prompt, or ""."""
    prompt_end = tokenizer.decode(prompt_ids[-_PROMPT_END_TOKENS:]).rstrip()
    return next((opener for opener in THINKING if prompt_end.endswith(opener)), "")


def answer_text(tokenizer: Any, prompt_ids: list[int], answer_ids: list[int]) -> str:
    """An answer without its special tokens, apart from the markers above.

    If the template opened a thinking block at the end of the prompt, the answer starts with it.
    """
    opened, special = opened_by(tokenizer, prompt_ids), _special_tokens(tokenizer, answer_ids)
    if not set(special.values()) & set(_ALL):
        return opened + tokenizer.decode(answer_ids, skip_special_tokens=True)
    kept = [token for token in answer_ids if token not in special or special[token] in _ALL]
    return opened + tokenizer.decode(kept)


def _special_tokens(tokenizer: Any, token_ids: list[int]) -> dict[int, str]:
    """The special tokens among these ids, with their text.

    They are found by decoding, since Mistral's tokenizers have no list of their added tokens.
    """
    return {
        token_id: tokenizer.decode([token_id])
        for token_id in set(token_ids)
        if not tokenizer.decode([token_id], skip_special_tokens=True)
        and tokenizer.decode([token_id])
    }
