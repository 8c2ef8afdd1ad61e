"""The files of a checkpoint or a recording, which no output may overwrite."""

import os
from os.path import realpath
from pathlib import Path

from quantcheck._checkpoint import model_files
from quantcheck._checkpoint.locate import REFERENCE_FOLDER, is_recording
from quantcheck._checkpoint.model_files import CARD, CODE, RECIPES, SETTINGS, WEIGHTS
from quantcheck._errors import QuantcheckError

# A new file of such a name changes the model too.
_LOADED = (*SETTINGS, *WEIGHTS, *CODE)


def protected_files(folder: Path) -> set[Path]:
    """The model's or the recording's files that are in this folder now."""
    if is_recording(folder):
        return set(folder.rglob("*"))
    # vLLM is given a template by its path, and an index may lead to shards in a subfolder.
    patterns = (*_LOADED, *CARD, *RECIPES, "*.jinja", "*/*.safetensors")
    named = {folder / name for name in model_files.names_in(folder, patterns)}
    return named | model_files.settings_files(folder)


def require_no_model_file(path: Path, writer: str) -> None:
    """Refuse a path that is a file of any model or recording, named in the command or not."""
    for target in (Path(realpath(path.parent), path.name), Path(realpath(path))):
        folder = target.parent
        enclosing = (parent.parent for parent in target.parents if parent.name == REFERENCE_FOLDER)
        if any(map(is_recording, (folder, *enclosing))):
            raise QuantcheckError(f"{writer} can't write {path}, which is inside a recording.")
        # The Hub's cache keeps a model's files under their hashes.
        is_cached = folder.name == "blobs" and os.path.isdir(folder.parent / "snapshots")
        is_model_file = any(_belongs(target, root) for root in target.parents[:2])
        if is_cached or is_model_file or target.suffix == ".safetensors":
            raise QuantcheckError(f"{writer} would overwrite {path}, which is a checkpoint's file.")


def _belongs(path: Path, folder: Path) -> bool:
    """Whether a path is, or would become, one of the files of the model in `folder`."""
    # In lower case, since some file systems take Config.json for config.json.
    name = path.relative_to(folder).as_posix().lower()
    if model_files.holds_model(folder):
        if model_files.matches(name, _LOADED):
            return True
    elif not model_files.names_in(folder, ("config.json", "*.safetensors", "*.gguf")):
        return False
    # A part of a model, such as a GGUF export or a download of the small files, has a card too.
    return os.path.isfile(path) and any(
        os.path.samefile(path, file) for file in protected_files(folder) if os.path.exists(file)
    )
