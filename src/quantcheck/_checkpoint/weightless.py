"""A checkpoint without its weights: what a recording keeps of the reference's files."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from quantcheck._checkpoint import model_files
from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._errors import DamagedFileError, explained

_HEADERS, _PATTERNS = "headers.json", "patterns.json"
# Sketches of every tensor. Up to format 5, a recording has the second instead, with only some.
WEIGHT_SKETCHES, _COUNT_SKETCHES = "weight-sketches.safetensors", "sketches.safetensors"
OWN_FILES = (_HEADERS, _PATTERNS, WEIGHT_SKETCHES, _COUNT_SKETCHES)
# In either, an empty tensor under this prefix marks a weight that is all zeros.
DEAD = "dead/"
# What recordings of formats 1 to 4 looked for. Later ones say so themselves, in patterns.json.
_FORMAT_4_PATTERNS = (
    *("*config.json", "*.index.json", "token*", "vocab*", "merges.txt", "*_tokens*.json"),
    *("chat_template*", "*.model", "*.tiktoken", "*.py"),
)
# tensor: (dtype, shape)
_Headers = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class WeightlessCheckpoint(Checkpoint):
    # Every file of the reference that matched one of these was recorded.
    patterns: tuple[str, ...] = ()


def is_known_absent(checkpoint: Checkpoint, name: str) -> bool:
    """Whether the model has no such file. A recording shows that only for what it looked for."""
    if (checkpoint.folder / name).is_file():
        return False
    return not isinstance(checkpoint, WeightlessCheckpoint) or model_files.matches(
        name, checkpoint.patterns
    )


def shows_every_weight(reference: Checkpoint) -> bool:
    """Whether each of a reference's tensors is on this machine, whole or as a sketch."""
    is_sketched = reference.sketches is not None and reference.sketches.name == WEIGHT_SKETCHES
    return is_sketched or reference.has_weights_here


def write_weightless(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a checkpoint's settings files and tensor headers into `folder`."""
    for path in model_files.settings_files(checkpoint.folder):
        name = path.relative_to(checkpoint.folder).as_posix()
        if not model_files.matches(name, model_files.INDEXES):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
    headers = {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()}
    (folder / _HEADERS).write_bytes(msgspec.json.encode(headers))
    patterns = [pattern for pattern in model_files.SETTINGS if pattern not in model_files.INDEXES]
    (folder / _PATTERNS).write_bytes(msgspec.json.encode(patterns))


def read_weightless(folder: Path, source: str, revision: str | None) -> WeightlessCheckpoint:
    path = folder / _HEADERS
    with explained(f"Can't read {path}", DamagedFileError):
        headers = msgspec.json.decode(path.read_bytes(), type=_Headers)
    sketches = folder / WEIGHT_SKETCHES
    return WeightlessCheckpoint(
        source,
        folder,
        revision,
        config=read_json_object(folder / "config.json"),
        tensors={name: TensorInfo(path, *header) for name, header in headers.items()},
        sketches=sketches if sketches.exists() else folder / _COUNT_SKETCHES,
        patterns=_patterns(folder / _PATTERNS),
    )


def _patterns(path: Path) -> tuple[str, ...]:
    if not path.exists():
        return _FORMAT_4_PATTERNS
    with explained(f"Can't read {path}", DamagedFileError):
        return msgspec.json.decode(path.read_bytes(), type=tuple[str, ...])
