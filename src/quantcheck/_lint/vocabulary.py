"""Whether the embedding has a row for each of the tokenizer's ids."""

from collections.abc import Iterator
from typing import Any

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import DamagedFileError, UnmeasurableError
from quantcheck._lint.loading.tokenizer import TokenizerFiles, loaded
from quantcheck._schema.problems import Problem
from quantcheck._wording import some

# A tower's output takes the place of such a token, so it is never looked up.
_PLACEHOLDERS = ("image_token", "video_token", "audio_token")
_EMBEDDINGS = ("embed_tokens.weight", "embed_tokens_per_layer.weight")


def embedding_rows(checkpoint: Checkpoint) -> int | None:
    """The embedding's rows. A few models have more than `vocab_size`, for input-only tokens."""
    if (size := checkpoint.size("vocab_size")) is None:
        return None
    tables = (tensor for name, tensor in checkpoint.tensors.items() if name.endswith(_EMBEDDINGS))
    return max([size, *(table.shape[0] for table in tables if table.shape)])


def vocabulary_problems(
    quantized: Checkpoint, ours: TokenizerFiles, theirs: TokenizerFiles | None, trusts_code: bool
) -> Iterator[Problem]:
    """Find token ids past the embedding. Raises as `loaded` does, for QUANT's tokenizer."""
    if (rows := embedding_rows(quantized)) is None:
        return
    past = _past(loaded(ours, trusts_code), rows)
    for token in _placeholders(quantized, ours, past):
        past.pop(token, None)
    if past and theirs and theirs.is_present:
        try:
            inherited = _past(
                loaded(theirs, trusts_code), embedding_rows(theirs.checkpoint) or rows
            )
        except DamagedFileError as error:
            raise UnmeasurableError(str(error)) from None
        past = dict(past.items() - inherited.items())
    if past:
        tokens = sorted(past, key=past.__getitem__)
        yield Problem(
            "tokens-past-embedding",
            f"{len(tokens):,} of the tokenizer's ids lie past the embedding's {rows:,} rows: "
            f"{some(tokens)}. vLLM can't run a prompt that holds one.",
            "Copy the tokenizer's files from the reference. If the model was trained with these "
            "tokens, export it with its resized embedding.",
            evidence={"tokens": {token: past[token] for token in tokens[:100]}, "rows": rows},
        )


def _past(tokenizer: Any, rows: int) -> dict[str, int]:
    return {token: number for token, number in tokenizer.get_vocab().items() if number >= rows}


def _placeholders(
    checkpoint: Checkpoint, files: TokenizerFiles, past: dict[str, int]
) -> Iterator[str]:
    extra = files.settings.get("extra_special_tokens")
    named = files.settings | (extra if isinstance(extra, dict) else {})
    for kind in _PLACEHOLDERS:
        ids = [checkpoint.config.get(f"{kind}_{suffix}") for suffix in ("id", "index")]
        yield from [token for token in past if token == named.get(kind) or past[token] in ids]
