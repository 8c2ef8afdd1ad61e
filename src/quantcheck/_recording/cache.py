"""The cache of recordings: made once, capped in size, and safe for several runs at a time.

A key has two halves. The first is the recording's kind, which is known at once. The second takes a
reading of all the weights. `KIND.lock` is held while a recording is made, checked or removed. A run
that reads one holds a `KEY.*.use` lock of its own, which the system releases even if it is killed.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from quantcheck._checkpoint.hashes import sha256
from quantcheck._checkpoint.locate import MANIFEST, REFERENCE_FOLDER, SEAL
from quantcheck._environment import number_from
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._recording.layout import is_cached_file
from quantcheck._recording.manifest import FORMAT_VERSION, Manifest
from quantcheck._recording.store import Recording, open_recording, read_manifest

_DEFAULT_CAP_GB = 50
_KEY_HALF_LENGTH = 16
_KEY = re.compile(r"[0-9a-f]{32}(\.partial)?")


@dataclass(frozen=True, slots=True)
class Entry:
    """One recording in the cache."""

    folder: Path
    bytes: int
    last_used: float

    def manifest(self) -> Manifest | None:
        """The recording's manifest, or None if it is unfinished or damaged."""
        try:
            return read_manifest(self.folder)
        except (OSError, ValueError):
            return None


def cache_folder() -> Path:
    chosen = os.environ.get("QUANTCHECK_CACHE")
    return Path(chosen).expanduser().resolve() if chosen else user_cache_path("quantcheck")


def recordings_folder() -> Path:
    return cache_folder() / "recordings"


def cap_bytes() -> int:
    chosen = number_from("QUANTCHECK_CACHE_GB", may_be_zero=True)
    return int(1e9 * (_DEFAULT_CAP_GB if chosen is None else chosen))


@contextmanager
def cached_recording(
    root: Path,
    kind: dict[str, Any],
    files: Callable[[], dict[str, str]],
    record: Callable[[Path], None],
) -> Iterator[Recording]:
    """Hold a cached recording open, after making it with `record` unless an intact one is there.

    A recording appears whole or not at all. `kind` holds all that changes one, but for the hashes
    that `files` waits for. If none of its kind is there, `record` runs before they are asked for. A
    second run waits for the first.
    """
    cap, first = cap_bytes(), _key_half(kind | {"format_version": FORMAT_VERSION})
    with ExitStack() as held:
        try:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / f"{first}.lock"):
                recording = _found_or_made(root, first, lambda: first + _key_half(files()), record)
                in_use = recording.folder.with_suffix(f".{uuid.uuid4().hex}.use")
                held.callback(in_use.unlink, missing_ok=True)
                held.enter_context(FileLock(in_use))
                os.utime(recording.folder)
        except OSError as error:
            raise QuantcheckError(
                f"Can't store the reference's recording in {root}: {error.strerror}. "
                "Set QUANTCHECK_CACHE to another folder, or pass --no-cache."
            ) from None
        shrink(root, cap)
        yield recording


def entries(root: Path) -> list[Entry]:
    """The cache's recordings, the most recently used first."""
    found = []
    for folder in root.glob("*"):
        # Another run may be removing it.
        with suppress(OSError):
            if _is_entry(folder):
                size = sum(path.stat().st_size for path in _own_files(folder))
                found.append(Entry(folder, size, folder.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.last_used)


def shrink(root: Path, most_bytes: int | None) -> list[Entry]:
    """Remove the least recently used recordings down to a size, or with None all of them.

    One that is in use is never removed. Returns those that were.
    """
    removed, found = [], entries(root)
    total = sum(entry.bytes for entry in found)
    for entry in reversed(found):
        is_wanted = most_bytes is not None and total <= most_bytes and not entry.folder.suffix
        if not is_wanted and _remove_unless_used(entry.folder):
            total -= entry.bytes
            removed.append(entry)
    return removed


def _is_entry(folder: Path) -> bool:
    """Whether a folder is a cached recording.

    The cache may be a folder that holds other things, and a UUID or an MD5 looks like a key.
    """
    if (
        not _KEY.fullmatch(folder.name)
        or folder.is_symlink()
        or (folder / REFERENCE_FOLDER).exists()
    ):
        return False
    names = {path.name for path in _own_files(folder)}
    is_unwritten = bool(folder.suffix) and not any(folder.iterdir())
    return is_unwritten or bool(names - {MANIFEST})


def _own_files(folder: Path) -> list[Path]:
    """An entry's files. The seal is last, so that it marks the entry until the rest is gone."""
    paths = (path for path in folder.iterdir() if is_cached_file(path.name) and path.is_file())
    return sorted(paths, key=lambda path: path.name == SEAL)


def _remove(folder: Path) -> None:
    """Remove an entry's own files, and its folder unless someone has put others into it."""
    for path in _own_files(folder):
        path.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def _key_half(facts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:_KEY_HALF_LENGTH]


def _found_or_made(
    root: Path, kind: str, key: Callable[[], str], record: Callable[[Path], None]
) -> Recording:
    if any(root.glob(kind + "?" * _KEY_HALF_LENGTH)):
        with suppress(DamagedFileError):
            return open_recording(root / key(), was_cached=True)
        with suppress(FileNotFoundError):
            _remove(root / key())
    partial = root / f"{kind}{'0' * _KEY_HALF_LENGTH}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        record(partial)
        (folder := root / key()).mkdir(exist_ok=True)
        for path in sorted(partial.iterdir(), key=lambda path: path.name == SEAL):
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Recording(folder, read_manifest(folder), sha256(folder / MANIFEST))


def _remove_unless_used(folder: Path) -> bool:
    try:
        with FileLock(folder.with_name(f"{folder.name[:_KEY_HALF_LENGTH]}.lock"), timeout=0):
            for reader in folder.parent.glob(f"{folder.stem}.*.use"):
                with FileLock(reader, timeout=0):
                    pass
                reader.unlink(missing_ok=True)
            _remove(folder)
    except (Timeout, OSError):
        return False
    return True
