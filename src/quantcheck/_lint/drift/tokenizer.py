"""Tokenizer drift: texts that two tokenizers encode or decode differently."""

from collections.abc import Iterator
from typing import Any

from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts
from quantcheck._wording import some

# What normalizers and pre-tokenizers treat in different ways.
_AWKWARD = (
    " It's  1234567.89 , I'LL say:\r\n\n\tcafe\u0301 caf\u00e9 \ufb01n \uff21\u00a0\U0001f642 \n"
)
_TOKENS_IN_A_SAMPLE = 1000


def tokenizer_differences(before: Any, after: Any, rows: int | None) -> Iterator[str]:
    """Phrases for how the tokenizers differ. Ids past QUANT's `rows` are another rule's."""
    vocab, vocab_now = before.get_vocab(), after.get_vocab()
    if moved := [token for token, number in vocab.items() if vocab_now.get(token) != number]:
        yield f"{len(moved):,} of the vocabulary's tokens, such as {min(moved)!r}"
    # Quantizers choose or add a padding token for their batches. No model reads or writes it.
    padding = {after.pad_token} - {before.eos_token, after.eos_token}
    new = vocab_now.keys() - vocab.keys() - padding
    if added := sorted(token for token in new if rows is None or vocab_now[token] < rows):
        yield f"tokens that only QUANT has ({some(added)})"
    texts = _sample_texts(before, sorted(vocab.values()))
    ids, ids_now = (tokenizer(texts, verbose=False)["input_ids"] for tokenizer in (before, after))
    if count := sum(old != new for old, new in zip(ids, ids_now, strict=True)):
        yield f"{count} of {len(texts)} sample texts"
    if not moved:
        markers = {*before.get_added_vocab(), *after.get_added_vocab()} - padding
        shared = {token: vocab[token] for token in sorted(markers & vocab.keys())}
        yield from _decoding_differences(before, after, shared, ids)


def _sample_texts(tokenizer: Any, token_ids: list[int]) -> list[str]:
    """The built-in prompts, and the whole vocabulary, which reaches every merge."""
    texts = [prompt.preview for prompt in load_prompts(None, PRESETS["standard"])]
    texts += [_AWKWARD, " a ".join(tokenizer.get_added_vocab())]
    for start in range(0, len(token_ids), _TOKENS_IN_A_SAMPLE):
        texts.append(_decoded(tokenizer, token_ids[start : start + _TOKENS_IN_A_SAMPLE]))
    return texts


def _decoding_differences(
    before: Any, after: Any, markers: dict[str, int], samples: list[list[int]]
) -> Iterator[str]:
    """Phrases for how decoding differs. A server's parsers never see a token that is special."""
    dropped, shown = [], []
    for token, number in markers.items():
        old, new = _decoded(before, [number]), _decoded(after, [number])
        if old and not new:
            dropped.append(token)
        elif new and not old:
            shown.append(token)
    if dropped:
        yield f"{some(dropped)}, which decoding now drops as special"
    if shown:
        yield f"{some(shown)}, which decoding no longer drops as special"
    added = {*before.get_added_vocab().values(), *after.get_added_vocab().values()}
    plain = ([number for number in ids if number not in added] for ids in samples)
    if count := sum(_decoded(before, ids) != _decoded(after, ids) for ids in plain):
        yield f"the decoding of {count} sample texts"


def _decoded(tokenizer: Any, token_ids: list[int]) -> str:
    """Decode token ids as vLLM decodes an answer."""
    text: str = tokenizer.decode(
        token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return text
