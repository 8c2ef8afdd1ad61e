"""The files of a checkpoint or a recording, which no output may take the place of."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from quantcheck._checkpoint.hashes import SETTINGS
from quantcheck._checkpoint.locate import STAND_IN, is_recording
from quantcheck._errors import QuantcheckError

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
_LOADED = (*SETTINGS, *_WEIGHTS, "*.jinja", "params.json", "tekken.json", "recipe.yaml")


def model_files(folder: Path) -> list[Path]:
    """What a run on this folder may read, or a loader would."""
    if is_recording(folder):
        return list(folder.rglob("*"))
    found = (*folder.glob("*"), *folder.glob("*/*.safetensors"), *folder.glob("*/*.jinja"))
    return [path for path in found if _is_loaded(path) or path.name == "README.md"]


def require_no_model_file(path: Path, who: str) -> None:
    """Of any model, named in the command or not. A new file of such a name would change it too."""
    for it in (Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))):
        folder = it.parent
        if is_recording(folder.parent if folder.name == STAND_IN else folder):
            raise QuantcheckError(f"{who} can't write {path}, which is inside a recording.")
        is_model = os.path.exists(folder / "config.json") and any(
            any(folder.glob(pattern)) for pattern in _WEIGHTS
        )
        # The Hub's cache keeps a model's files under their hashes.
        is_cached = folder.name == "blobs" and os.path.isdir(folder.parent / "snapshots")
        if is_cached or (is_model and _is_loaded(it)) or it.suffix == ".safetensors":
            raise QuantcheckError(f"{who} would overwrite {path}, which is a checkpoint's file.")


def _is_loaded(path: Path) -> bool:
    return any(fnmatchcase(path.name.lower(), pattern) for pattern in _LOADED)
