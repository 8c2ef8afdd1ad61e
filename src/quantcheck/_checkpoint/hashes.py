"""SHA-256 of the files that decide what a checkpoint computes."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.model_files import settings_files
from quantcheck._checkpoint.naming import layers_prefix
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._files import write_atomically

_MAX_READERS = 8
_MIN_MEMOIZED_BYTES = 2**26
_FINGERPRINT_BYTES = 2**16


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def settings_hashes(folder: Path) -> dict[str, str]:
    """The SHA-256 of each of a model's files but its weights, by name."""
    with trying_to("read", folder):
        return {
            path.relative_to(folder).as_posix(): sha256(path) for path in settings_files(folder)
        }


class Digest:
    """A running SHA-256 of a file, and of some of its tensors, fed the file's bytes in order."""

    def __init__(self, tensors: Iterable[TensorInfo]) -> None:
        self.position, self._whole = 0, hashlib.sha256()
        self._parts = {
            tensor: hashlib.sha256() for tensor in sorted(tensors, key=lambda tensor: tensor.start)
        }
        self._unfinished = deque(self._parts)

    def update(self, data: Any) -> None:
        view, start = memoryview(data).cast("B"), self.position
        self._whole.update(view)
        self.position += len(view)
        while self._unfinished and (tensor := self._unfinished[0]).start < self.position:
            end = tensor.start + tensor.bytes
            self._parts[tensor].update(view[max(tensor.start - start, 0) : end - start])
            if end > self.position:
                break
            self._unfinished.popleft()

    def result(self) -> "_FileHashes":
        parts = {tensor.start: hasher.hexdigest() for tensor, hasher in self._parts.items()}
        return _FileHashes(self._whole.hexdigest(), parts)


class _FileHashes(msgspec.Struct, frozen=True):
    file: str
    # Each tensor's hash, by its offset in the file.
    tensors: dict[int, str]


def unquantized_parts(checkpoint: Checkpoint) -> dict[Path, list[TensorInfo]]:
    """Each file's float tensors outside the layers, which quantizing seldom changes."""
    found: dict[Path, list[TensorInfo]] = {
        tensor.file: [] for tensor in checkpoint.tensors.values()
    }
    layers = layers_prefix(checkpoint)
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype in WIDE_FLOATS and tensor.bytes and not name.startswith(layers):
            found[tensor.file].append(tensor)
    return found


def _read_whole(path: Path, digest: Digest) -> None:
    with path.open("rb") as file:
        hashlib.file_digest(file, lambda: digest)  # type: ignore[type-var]


class Hashes:
    """The file hashes of one run. `memo` is a folder that keeps large files' for later runs."""

    def __init__(self, memo: Path | None) -> None:
        self._memo, self._known = memo, dict[str, _FileHashes]()
        self._latest: dict[Path, _FileHashes] = {}

    def of(
        self,
        path: Path,
        tensors: Iterable[TensorInfo] = (),
        read: Callable[[Path, Digest], None] = _read_whole,
    ) -> str:
        """A file's SHA-256. `read` is called unless the file was hashed and is unchanged since."""

        def hashed() -> _FileHashes:
            read(path, digest := Digest(tensors))
            return digest.result()

        stat = path.stat()
        # Unlike the modification time, the change time can't be set back by a copy.
        state = (
            f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        )
        if state not in self._known:
            if self._memo and stat.st_size >= _MIN_MEMOIZED_BYTES:
                entry = self._memo / hashlib.sha256(state.encode(errors="replace")).hexdigest()
                self._known[state] = _memoized(entry, hashed)
            else:
                self._known[state] = hashed()
        self._latest[path] = self._known[state]
        return self._known[state].file

    def of_tensor(self, tensor: TensorInfo) -> str | None:
        """A tensor's SHA-256, if it was among the `tensors` when its file was hashed."""
        found = self._latest.get(tensor.file)
        return found.tensors.get(tensor.start) if found and tensor.bytes else None

    def by_name(
        self, checkpoint: Checkpoint, on_progress: Callable[[float], None]
    ) -> dict[str, str]:
        """The SHA-256 of each of a checkpoint's files, by its path within the folder."""
        parts = unquantized_parts(checkpoint)
        paths = parts.keys() | settings_files(checkpoint.folder)

        def digest(path: Path) -> str:
            with trying_to("read", path):
                return self.of(path, parts.get(path, ()))

        hashes: dict[str, str] = {}
        on_progress(0)
        with readers() as pool:
            for path, found in zip(sorted(paths), pool.map(digest, sorted(paths)), strict=True):
                hashes[path.relative_to(checkpoint.folder).as_posix()] = found
                on_progress(len(hashes) / len(paths))
        return hashes


def fingerprint(checkpoint: Checkpoint) -> str:
    """A quick hash of each weight file's middle: equal for equal weights, seldom for others."""
    digest = hashlib.sha256()
    for path in sorted({tensor.file for tensor in checkpoint.tensors.values()}):
        with trying_to("read", path), path.open("rb") as file:
            file.seek(path.stat().st_size // 2)
            digest.update(file.read(_FINGERPRINT_BYTES))
    return digest.hexdigest()


@contextmanager
def readers() -> Iterator[ThreadPoolExecutor]:
    """A thread pool for hashing files, since one core hashes more slowly than a fast disk reads."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_READERS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _memoized(entry: Path, hashed: Callable[[], _FileHashes]) -> _FileHashes:
    """The hashes stored in `entry`, or else those from `hashed`, which are then stored there."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(entry.read_bytes(), type=_FileHashes)
    found = hashed()
    with suppress(OSError, QuantcheckError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, msgspec.json.encode(found).decode())
    return found
