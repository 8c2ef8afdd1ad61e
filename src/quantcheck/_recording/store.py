"""Recordings on disk, and the cache that keeps them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from quantcheck._checkpoint.hashes import sha256
from quantcheck._errors import QuantcheckError
from quantcheck._recording.manifest import FORMAT_VERSION, Manifest

_MANIFEST = "recording.json"


@dataclass(frozen=True, slots=True)
class Recording:
    folder: Path
    manifest: Manifest
    was_cached: bool = False


def cache_folder() -> Path:
    chosen = os.environ.get("QUANTCHECK_CACHE")
    return Path(chosen).expanduser().resolve() if chosen else user_cache_path("quantcheck")


def recording_key(identity: dict[str, Any]) -> str:
    """`identity` holds everything that changes what a recording holds."""
    text = json.dumps(identity | {"format_version": FORMAT_VERSION}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def seal(folder: Path, manifest: Manifest) -> None:
    """Finish a recording whose tensor files are written."""
    manifest.files = {path.name: sha256(path) for path in sorted(folder.glob("*.safetensors"))}
    (folder / _MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / _MANIFEST).read_bytes())


def intact_manifest(folder: Path) -> Manifest | None:
    """The manifest, if the recording is whole and this release can read it."""
    try:
        manifest = read_manifest(folder)
        whole = all(sha256(folder / name) == digest for name, digest in manifest.files.items())
    except (OSError, ValueError):
        return None
    return manifest if whole and manifest.format_version == FORMAT_VERSION else None


def cached_recording(root: Path, key: str, record: Callable[[Path], None]) -> Recording:
    """The recording under this key, made with `record` unless an intact one is there.

    A second run with the same key waits for the first. A recording appears whole or not at all.
    """
    folder, partial = root / key, root / f"{key}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{key}.lock"):
            if manifest := intact_manifest(folder):
                return Recording(folder, manifest, was_cached=True)
            for stale in (folder, partial):
                shutil.rmtree(stale, ignore_errors=True)
            try:
                partial.mkdir()
                record(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return Recording(folder, read_manifest(folder))
    except OSError as error:
        raise QuantcheckError(
            f"Can't store the reference's recording in {root}: {error.strerror}. "
            "Set QUANTCHECK_CACHE to another folder, or pass --no-cache."
        ) from None
