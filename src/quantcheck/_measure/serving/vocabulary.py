"""The reference's tokenizer, for reading a server's tokens and spelling them."""

from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from quantcheck._engines.server.logprobs import Token
from quantcheck._measure.spelling import Speller
from quantcheck._prompts.encode import load_tokenizer


class Vocabulary:
    """It answers a Speller as transformers' tokenizer does, which takes seconds to import."""

    def __init__(self, folder: Path, *, trusts_code: bool) -> None:
        self._folder, self._trusts_code, file = folder, trusts_code, folder / "tokenizer.json"
        self._quick = Tokenizer.from_file(str(file)) if file.is_file() else None

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(str(self._folder), trust_remote_code=self._trusts_code)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: Any = (self._quick or self.tokenizer).encode(
            text, add_special_tokens=add_special_tokens
        )
        return list(getattr(ids, "ids", ids))

    def decode(self, token_ids: list[int], **_: Any) -> str:
        return str((self._quick or self.tokenizer).decode(token_ids, skip_special_tokens=False))

    def id_of(self, token: Token) -> int | None:
        """None for a text that no token has, or that several have."""
        return token if isinstance(token, int) else self._ids.get(token)

    @cached_property
    def _ids(self) -> dict[str, int | None]:
        pieces, speller = (self._quick or self.tokenizer).get_vocab(), Speller(self)
        spelled: dict[str, int | None] = {}
        for token_id in pieces.values():
            text = speller.token(token_id)
            spelled[text] = None if text in spelled else token_id
        return dict(pieces) | spelled
