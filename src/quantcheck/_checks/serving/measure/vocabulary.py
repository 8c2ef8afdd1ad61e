"""The reference's tokenizer, for mapping a server's tokens to ids and back."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from quantcheck._checkpoint.files import read_json_object, text_config
from quantcheck._checks.detokenizer import Detokenizer
from quantcheck._engines.openai.logprobs import Token, well_formed
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._prompts.templates import tokenizer_folder

REPLACEMENT = "\ufffd"
# A byte-level BPE vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
# SentencePiece's byte fallback.
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_CONTINUATION_BYTES = range(0x80, 0xC0)


class Vocabulary:
    """A tokenizer for `Detokenizer` that avoids transformers, which takes seconds to import."""

    def __init__(self, folder: Path, flags: EngineFlags) -> None:
        self._model_folder, self._folder = folder, tokenizer_folder(folder, flags)
        self._trusts_code, file = flags.trusts_code, self._folder / "tokenizer.json"
        self._fast = Tokenizer.from_file(str(file)) if file.is_file() else None
        if self._fast:
            self._fast.no_truncation()
            self._fast.no_padding()

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(str(self._folder), trust_remote_code=self._trusts_code)

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: Any = (self._fast or self.tokenizer).encode(
            text, add_special_tokens=add_special_tokens
        )
        return list(getattr(ids, "ids", ids))

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False, **_: Any) -> str:
        tokenizer = self._fast or self.tokenizer
        return str(tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def has(self, token_id: int) -> bool:
        return token_id in self._pieces

    def bytes_of(self, token_id: int) -> bytes:
        return self._bytes.get(token_id, b"")

    def is_fragment(self, token_id: int) -> bool:
        return _is_fragment(self.bytes_of(token_id))

    def candidates(self, token: Token, before: list[int]) -> list[int]:
        """The ids that a server may mean by a token that comes after `before`, likeliest first."""
        if isinstance(token, int):
            return [token]
        if isinstance(token, bytes):
            return self._by_bytes.get(token, [])
        raw = token.encode(errors="replace")
        found = [*self._by_bytes.get(raw, ()), *self._by_other_spellings.get(token, ())]
        # vLLM gives the token that completes a character the whole of that character.
        pending = b"".join(map(self.bytes_of, before[-4:]))
        for start, byte in enumerate(raw):
            if byte in _CONTINUATION_BYTES and pending.endswith(raw[:start]):
                found += self._by_bytes.get(raw[start:], ())
        return list(dict.fromkeys(found))

    @cached_property
    def stop_ids(self) -> list[int]:
        """The end-of-sequence tokens that the model's files name."""
        generation, config, tokenizer = (
            read_json_object(file) if file.is_file() else {}
            for file in (
                self._model_folder / "generation_config.json",
                self._model_folder / "config.json",
                self._folder / "tokenizer_config.json",
            )
        )
        found: list[int] = []
        for settings in (generation, config, text_config(config)):
            named = settings.get("eos_token_id")
            found += well_formed(named if isinstance(named, list) else [named], list[int]) or []
        piece = tokenizer.get("eos_token")
        piece = piece.get("content") if isinstance(piece, dict) else piece
        found += [token_id for token_id, own in self._pieces.items() if own == piece]
        return list(filter(self.has, dict.fromkeys(found)))

    @cached_property
    def _pieces(self) -> dict[int, str]:
        vocabulary = (self._fast or self.tokenizer).get_vocab()
        return dict(sorted((token_id, piece) for piece, token_id in vocabulary.items()))

    @cached_property
    def _bytes(self) -> dict[int, bytes]:
        detokenizer = Detokenizer(self)
        return {
            token_id: _bytes_of(piece, detokenizer.token(token_id))
            for token_id, piece in self._pieces.items()
        }

    @cached_property
    def _by_bytes(self) -> dict[bytes, list[int]]:
        """The ids for each byte string. A regular token comes before its byte fallback."""
        found = defaultdict(list)
        for token_id in sorted(
            self._bytes, key=lambda token_id: self._pieces[token_id].startswith("<0x")
        ):
            found[self._bytes[token_id]].append(token_id)
        return found

    @cached_property
    def _by_other_spellings(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for token_id, piece in self._pieces.items():
            for text in {piece, *_other_spellings(piece, self._bytes[token_id])}:
                found[text].append(token_id)
        # Some servers print no special token.
        found[""] += self.stop_ids
        return found


def _bytes_of(piece: str, text: str) -> bytes:
    """Return a token's bytes, from its piece in the vocabulary and the text it decodes to."""
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    if REPLACEMENT in text and all(char in _BYTE_OF for char in piece):
        return bytes(_BYTE_OF[char] for char in piece)
    return text.encode(errors="replace")


def _is_fragment(raw: bytes) -> bool:
    """Whether a token's bytes hold a part of a character."""
    return raw.decode(errors="ignore").encode() != raw


def _other_spellings(piece: str, raw: bytes) -> Iterator[str]:
    """How servers write a token, other than as its text or its piece."""
    if piece.startswith("▁"):
        # SentencePiece drops the space before a token that is decoded alone.
        yield raw.decode(errors="replace").removeprefix(" ")
    if not _is_fragment(raw):
        return
    # What decoding it alone gives, and vLLM's nothing.
    yield from (raw.decode(errors="replace"), "")
    # SGLang's, DeepSeek's and OpenAI's.
    escaped = raw.decode("ascii", errors="backslashreplace")
    yield from (raw.decode("latin-1"), escaped, f"bytes:{escaped}")
    yield raw.decode(errors="backslashreplace")
