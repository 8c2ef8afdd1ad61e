"""SHA-256 of the files that decide what a checkpoint computes."""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import QuantcheckError
from quantcheck._files import write_atomically

_MOST_READERS = 8
_LEAST_REMEMBERED_BYTES = 2**26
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


class Hashes:
    """Those of one run. `memo` is a folder that keeps the large files' for later runs."""

    def __init__(self, memo: Path | None) -> None:
        self._memo, self._known = memo, dict[str, str]()

    def of(self, path: Path, read: Callable[[Path], str] = sha256) -> str:
        """`read` is called unless the file is known, and is as it was then."""
        stat = path.stat()
        # Unlike the modification time, the change time can't be set back by a copy.
        state = (
            f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        )
        if state not in self._known:
            if self._memo and stat.st_size >= _LEAST_REMEMBERED_BYTES:
                entry = self._memo / hashlib.sha256(state.encode(errors="replace")).hexdigest()
                self._known[state] = _remembered(entry, lambda: read(path))
            else:
                self._known[state] = read(path)
        return self._known[state]

    def by_name(
        self, checkpoint: Checkpoint, on_progress: Callable[[float], None]
    ) -> dict[str, str]:
        paths = {tensor.file for tensor in checkpoint.tensors.values()}
        paths |= settings_files(checkpoint.folder)

        def digest(path: Path) -> str:
            try:
                return self.of(path)
            except OSError as error:
                raise QuantcheckError(f"Can't read {path}: {error.strerror}.") from None

        hashes: dict[str, str] = {}
        on_progress(0)
        with readers() as pool:
            for path, found in zip(sorted(paths), pool.map(digest, sorted(paths)), strict=True):
                hashes[path.relative_to(checkpoint.folder).as_posix()] = found
                on_progress(len(hashes) / len(paths))
        return hashes


@contextmanager
def readers() -> Iterator[ThreadPoolExecutor]:
    """One core hashes more slowly than a fast disk reads."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _remembered(entry: Path, read: Callable[[], str]) -> str:
    with suppress(OSError, ValueError):
        if len(bytes.fromhex(digest := entry.read_text())) == hashlib.sha256().digest_size:
            return digest
    digest = read()
    with suppress(OSError, QuantcheckError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, digest)
    return digest
