"""SHA-256 of the files that decide what a checkpoint computes."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import QuantcheckError
from quantcheck._files import write_atomically

_MOST_READERS = 8
# Named, so that a report saved into the folder doesn't make it another checkpoint.
SETTINGS = (
    "*config.json",
    "*.index.json",
    "token*",
    "vocab*",
    "merges.txt",
    "*_tokens*.json",
    "chat_template*",
    "*.model",
    "*.tiktoken",
    "*.py",
)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def settings_files(folder: Path) -> set[Path]:
    return {path for glob in SETTINGS for path in folder.glob(glob) if path.is_file()}


def file_hashes(
    checkpoint: Checkpoint, memo: Path | None, on_file: Callable[[int, int], None]
) -> dict[str, str]:
    """Hashes by file name. `memo` is a folder that spares hashing an unchanged file twice."""
    paths = {tensor.file for tensor in checkpoint.tensors.values()}
    paths |= settings_files(checkpoint.folder)

    def digest(path: Path) -> str:
        try:
            return _remembered(path, memo) if memo else sha256(path)
        except OSError as error:
            raise QuantcheckError(f"Can't read {path}: {error.strerror}.") from None

    hashes: dict[str, str] = {}
    on_file(0, len(paths))
    # One core hashes more slowly than a fast disk reads.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS))
    try:
        for path, found in zip(sorted(paths), pool.map(digest, sorted(paths)), strict=True):
            hashes[path.relative_to(checkpoint.folder).as_posix()] = found
            on_file(len(hashes), len(paths))
    finally:
        pool.shutdown(cancel_futures=True)
    return hashes


def _remembered(path: Path, memo: Path) -> str:
    stat = path.stat()
    if stat.st_size < 2**26:
        return sha256(path)
    # Unlike the modification time, the change time can't be set back by a copy.
    state = f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    entry = memo / hashlib.sha256(state.encode(errors="replace")).hexdigest()
    with suppress(OSError, ValueError):
        if len(bytes.fromhex(digest := entry.read_text())) == hashlib.sha256().digest_size:
            return digest
    digest = sha256(path)
    with suppress(OSError, QuantcheckError):
        memo.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, digest)
    return digest
