"""A recording copied to the user's own folder, which appears whole or not at all."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from quantcheck._checkpoint.locate import MANIFEST, REFERENCE_FOLDER, SEAL
from quantcheck._checkpoint.model_files import settings_files
from quantcheck._checkpoint.weightless import OWN_FILES
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._files import scratch_beside
from quantcheck._recording.layout import is_exported_tensor_file
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import read_manifest, seal

_SWAP_ATTEMPTS = 5


def export(
    source: Path, manifest: Manifest, out: Path, write_weightless: Callable[[Path], None]
) -> int:
    """Copy a cached recording to `out`, and return its size in bytes."""
    partial = scratch_beside(out)
    with trying_to("write", out):
        try:
            (partial / REFERENCE_FOLDER).mkdir(parents=True)
            manifest.files = {
                name: digest
                for name, digest in manifest.files.items()
                if is_exported_tensor_file(name)
            }
            for name in manifest.files:
                shutil.copyfile(source / name, partial / name)
            write_weightless(partial / REFERENCE_FOLDER)
            seal(partial, manifest)
            size = sum(path.stat().st_size for path in partial.rglob("*") if path.is_file())
            require_replaceable(out, is_marked=True)
            _swap(partial, out)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return size


def _swap(partial: Path, out: Path) -> None:
    """Put `partial` in the place of `out`. Of two runs that write one folder, the later wins."""
    replaced: list[Path] = []
    try:
        for attempts_left in reversed(range(_SWAP_ATTEMPTS)):
            replaced.append(old := scratch_beside(out))
            with suppress(FileNotFoundError):
                out.rename(old)
            try:
                partial.rename(out)
                return
            except BaseException as error:
                # This fails if another run has just put its own there.
                with suppress(OSError):
                    old.rename(out)
                if not (attempts_left and isinstance(error, OSError)):
                    raise
    finally:
        # If neither could be put there, the old one is all that is left.
        if out.exists() or not partial.exists():
            for old in replaced:
                shutil.rmtree(old, ignore_errors=True)


def require_replaceable(out: Path, *, is_marked: bool) -> None:
    """Refuse an `out` that is neither empty nor a recording with nothing else put into it.

    `is_marked` says whether it is taken for a recording.
    """
    # FileNotFoundError, or a new inode, means that another run is putting its own recording there.
    with trying_to("write", out), suppress(FileNotFoundError):
        inode = out.stat().st_ino
        ours = _own_paths(out) if is_marked else set()
        waiting = sorted(os.listdir(out))
        for name in waiting:
            if name in ours and (out / name).is_dir():
                waiting += (f"{name}/{inner}" for inner in sorted(os.listdir(out / name)))
            is_ours = name in ours or (is_marked and is_exported_tensor_file(name))
            if not is_ours and os.path.basename(name) != ".DS_Store" and out.stat().st_ino == inode:
                raise QuantcheckError(
                    f"--out {out} holds {name}, which is no part of a recording and would be "
                    "lost. Name a new folder."
                )


def _own_paths(folder: Path) -> set[str]:
    """A recording's files and their folders: those that it lists, or in a damaged one, could."""
    try:
        names = set(read_manifest(folder).files)
    except (OSError, ValueError):
        if not (folder / SEAL).exists():
            # Another program's recording.json.
            return set()
        names = {
            path.relative_to(folder).as_posix()
            for path in settings_files(folder / REFERENCE_FOLDER)
        }
        names |= {f"{REFERENCE_FOLDER}/{name}" for name in OWN_FILES}
    folders = {parent.as_posix() for name in names for parent in Path(name).parents}
    return {MANIFEST, SEAL, REFERENCE_FOLDER, *names, *folders}
