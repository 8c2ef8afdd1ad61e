"""The reference's logprobs, rebuilt from a recording in NumPy, which loads in no time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.headers import TensorInfo, read_header
from quantcheck._checkpoint.locate import Located
from quantcheck._checkpoint.streaming import as_floats
from quantcheck._checks.logits.records import TRAFFIC_FILE
from quantcheck._recording.manifest import Sequence

Rows = NDArray[np.float32]
_BLOCK_ELEMENTS = 2**25


def hidden_states(folder: Path, batches: list[list[Sequence]]) -> dict[int, Rows]:
    """Return the last hidden states [scored tokens, hidden_size] of each prompt."""
    states: dict[int, Rows] = {}
    for number, batch in enumerate(batches):
        if batch:
            rows = _values(_tensors(folder / f"hidden-{number}.safetensors")["hidden"])
            ends = np.cumsum(
                [len(sequence.token_ids) - sequence.first_scored for sequence in batch]
            )
            states |= zip(
                (sequence.prompt for sequence in batch), np.split(rows, ends), strict=False
            )
    return states


def traffic_states(folder: Path) -> dict[int, Rows]:
    """Return the same for each traffic prompt, if the recording has any."""
    path = folder / f"{TRAFFIC_FILE}.safetensors"
    tensors = _tensors(path) if path.exists() else {}
    return {int(prompt): _values(tensor) for prompt, tensor in tensors.items()}


def logprobs(folder: Path, hidden: Rows, finish: tuple[float | None, float]) -> Iterator[Rows]:
    """Yield full-vocabulary logprobs for each hidden state, rounded where the engine rounds.

    `finish` is the soft cap and the scale that follow `lm_head`.
    """
    tensors = _tensors(folder / "head.safetensors")
    bias, offset = (
        _values(tensors.pop(name)) if name in tensors else None for name in ("bias", "offset")
    )
    blocks, (soft_cap, scale) = [tensors[name] for name in sorted(tensors)], finish
    edges = np.cumsum([0, *(block.shape[0] for block in blocks)])
    rounded, step = partial(_rounded, dtype=blocks[0].dtype), max(1, _BLOCK_ELEMENTS // edges[-1])
    logits = np.empty((min(step, len(hidden)), edges[-1]), np.float32)
    for rows in (hidden[start : start + step] for start in range(0, len(hidden), step)):
        for block, start, stop in zip(blocks, edges, edges[1:], strict=False):
            np.matmul(rows, _values(block).T, out=logits[: len(rows), start:stop])
        for row in logits[: len(rows)]:
            row = rounded(row if bias is None else row + bias)
            if soft_cap is not None:
                row = rounded(rounded(np.tanh(rounded(row / soft_cap))) * soft_cap)
            row = row if scale == 1 else rounded(row * scale)
            if offset is not None:
                row = np.maximum(row + offset, row.min() + thresholds.SUPPRESSED_LOGPROB)
            row -= row.max()
            yield row - np.log(np.exp(row).sum())


def _tensors(path: Path) -> dict[str, TensorInfo]:
    return read_header(path, partial(Located(str(path), path.parent).read, path))


def _values(tensor: TensorInfo) -> Rows:
    bits = np.memmap(tensor.file, f"<u{tensor.bits // 8}", "r", tensor.start, tensor.shape)
    return as_floats(np.asarray(bits), tensor.dtype)


def _rounded(values: Rows, dtype: str) -> Rows:
    if dtype != "BF16":
        return values.astype(np.float16 if dtype == "F16" else np.float32).astype(np.float32)
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000).view(np.float32)
