"""Token ids as text, so that a saved report needs no tokenizer."""

from typing import Any

from quantcheck._recording.manifest import Sequence
from quantcheck._schema.measurements import TokenScores

# What a part of a character's bytes decodes to.
_FRAGMENT = "\ufffd"
_MOST_FRAGMENTS = 12
# lm_head is often wider than the vocabulary. For such ids SentencePiece and tiktoken raise the
# first, tokenizers the second, and mistral_common the last.
_UNKNOWN_ID = (LookupError, OverflowError, ValueError)


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[int, str] = {}
        # SentencePiece drops the space before a text's first token, so another goes before it.
        self._lead: list[int] = tokenizer.encode("a", add_special_tokens=False)

    def token(self, token_id: int) -> str:
        if token_id not in self._known:
            self._known[token_id] = self.continuation([token_id]) or f"<id {token_id}>"
        return self._known[token_id]

    def running(self, token_ids: list[int]) -> list[str]:
        """Return a text for each token. A character that spans several goes to the last of them."""
        texts = [self.token(token_id) for token_id in token_ids]
        start = 0
        while start < len(texts):
            stop = start + 1
            if texts[start].endswith(_FRAGMENT):
                for end in range(start + 2, min(start + _MOST_FRAGMENTS, len(texts)) + 1):
                    whole = self.continuation(token_ids[start:end])
                    if whole and not whole.endswith(_FRAGMENT):
                        texts[start:end], stop = [*[""] * (end - start - 1), whole], end
                        break
            start = stop
        return texts

    def continuation(self, token_ids: list[int]) -> str:
        """Return the text that these tokens add to a prompt."""
        lead: str = self._tokenizer.decode(self._lead, clean_up_tokenization_spaces=False)
        ids = [*self._lead, *token_ids]
        try:
            whole: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        except _UNKNOWN_ID:
            return ""
        except TypeError:
            # A tokenizer in Python looks an unknown id up as None, and then fails to join it.
            if max(token_ids) < len(self._tokenizer):
                raise
            return ""
        return whole.removeprefix(lead)


def detokenize_scores(
    tokenizer: Any, sequences: list[Sequence], scores: list[TokenScores]
) -> dict[int, str]:
    """Fill in the text of the scored tokens, and return that of the models' top choices by id."""
    detokenizer, choices = Detokenizer(tokenizer), set[int]()
    token_ids = {sequence.prompt: sequence.token_ids for sequence in sequences}
    for score in scores:
        score.text = detokenizer.running(token_ids[score.prompt])[score.first_position :]
        choices.update(*score.choices_reference, *score.choices_quantized)
    return {token_id: detokenizer.token(token_id) for token_id in sorted(choices)}
