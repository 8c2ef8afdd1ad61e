"""A checkpoint without its weights: what a recording keeps of the reference's files."""

import shutil
from pathlib import Path

import msgspec

from quantcheck._checkpoint.files import INDEX, Checkpoint, read_json_object
from quantcheck._checkpoint.hashes import settings_files
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._errors import DamagedFileError, explained

_HEADERS = "headers.json"
SKETCHES = "sketches.safetensors"
# tensor: (dtype, shape)
_Headers = dict[str, tuple[str, tuple[int, ...]]]


def write_stand_in(checkpoint: Checkpoint, folder: Path) -> None:
    for path in settings_files(checkpoint.folder):
        if path.name != INDEX:
            shutil.copyfile(path, folder / path.name)
    headers = {name: (it.dtype, it.shape) for name, it in checkpoint.tensors.items()}
    (folder / _HEADERS).write_bytes(msgspec.json.encode(headers))


def read_stand_in(folder: Path, source: str, revision: str | None) -> Checkpoint:
    path = folder / _HEADERS
    with explained(f"Can't read {path}", DamagedFileError):
        headers = msgspec.json.decode(path.read_bytes(), type=_Headers)
    return Checkpoint(
        source,
        folder,
        revision,
        config=read_json_object(folder / "config.json"),
        tensors={name: TensorInfo(path, *it) for name, it in headers.items()},
        sketches=folder / SKETCHES,
    )
