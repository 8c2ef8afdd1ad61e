"""Sketch the reference's weights for a recording, and compare QUANT's with the reference's."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.weightless import WEIGHT_SKETCHES, shows_every_weight
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.steps import BothModels
from quantcheck._checks.weights.descriptions import named_tokens
from quantcheck._checks.weights.records import Comparison
from quantcheck._errors import blaming_the_reference

_OLD_RECORDING = "this recording is too old to have sketches of them. Record the reference again"
_ON_THE_HUB = "they are on the Hub. Pass --download-reference"


def export(checkpoint: Checkpoint, folder: Path, on_progress: Callable[[float], None]) -> None:
    # Imported here and below, so that a command which compares nothing does not wait for torch.
    from quantcheck._checks.weights.sketches import write_sketches

    with blaming_the_reference():
        write_sketches(checkpoint, folder / WEIGHT_SKETCHES, on_progress)


def read_files(evidence: Evidence, files: BothModels) -> Evidence:
    if not shows_every_weight(files.reference):
        why = _OLD_RECORDING if files.reference.sketches else _ON_THE_HUB
        return evidence.having(Comparison(why_not=why))
    from quantcheck._checks.weights.comparison import compare_weights

    on_progress = partial(files.on_progress, "comparing the weights")
    comparison = compare_weights(files.reference, files.quantized, on_progress)
    token_ids = {
        token
        for matrix in comparison.matrices
        for place in (matrix.strays, matrix.outliers)
        for token in named_tokens(matrix, place)
    }
    comparison.tokens = _token_texts(files.quantized, token_ids) if token_ids else {}
    return evidence.having(comparison)


def _token_texts(checkpoint: Checkpoint, token_ids: set[int]) -> dict[int, str]:
    """The text of those tokens that the checkpoint's tokenizer.json has."""
    from tokenizers import Tokenizer

    # The library raises a bare Exception for a file that is missing or damaged, which lint reports.
    with suppress(Exception):
        tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_folder / "tokenizer.json"))
        texts = {token: tokenizer.decode([token], skip_special_tokens=False) for token in token_ids}
        return {token: text for token, text in texts.items() if text}
    return {}
