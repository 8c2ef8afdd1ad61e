"""Temporary folders. Those that a killed run left are removed by the next."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

# Short, since engines put sockets in these folders, and a socket's path has about 100 bytes.
_PREFIX = "qc-"
_LOCK, _MARK = ".lock", ".quantcheck-scratch"


@contextmanager
def scratch_folder(within: Path | None = None) -> Iterator[Path]:
    """A folder among the temporary files, or hidden `within` another, to be renamed from there."""
    root, prefix = within or Path(tempfile.gettempdir()), f"{'.' if within else ''}{_PREFIX}"
    _sweep(root, prefix)
    made = tempfile.TemporaryDirectory(prefix=prefix, dir=root, ignore_cleanup_errors=True)
    with made as name, FileLock(Path(name, _LOCK)):
        # Only once it is locked, so that no other run takes it for abandoned.
        Path(name, _MARK).touch()
        yield Path(name)


def _sweep(root: Path, prefix: str) -> None:
    for folder in root.glob(f"{prefix}*"):
        # A lock that is held raises Timeout, which is an OSError.
        with suppress(OSError):
            is_ours = not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid()
            if is_ours and not folder.is_symlink() and (folder / _MARK).exists():
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)
