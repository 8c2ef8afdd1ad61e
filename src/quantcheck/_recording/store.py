"""A recording on disk: sealed with checksums, and opened only if they hold."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from quantcheck._checkpoint.hashes import sha256
from quantcheck._checkpoint.locate import MANIFEST, REFERENCE_FOLDER, SEAL
from quantcheck._checkpoint.model_files import settings_files
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._files import parse_json
from quantcheck._recording.manifest import FORMAT_VERSION, Manifest


@dataclass(frozen=True, slots=True)
class Recording:
    folder: Path
    manifest: Manifest
    # The manifest's SHA-256, which covers every other file's.
    digest: str
    was_cached: bool = False

    def require_unchanged(self) -> None:
        """Refuse a recording that was replaced during the run, which would mix two references."""
        try:
            is_same = sha256(self.folder / MANIFEST) == self.digest
        except OSError:
            is_same = False
        if not is_same:
            raise QuantcheckError(f"{self.folder} was replaced during the run. Run it again.")


def seal(folder: Path, manifest: Manifest) -> None:
    """Finish a recording whose other files are written.

    A file that the manifest lists already keeps its checksum, so a bad copy of it is refused.
    """
    paths = sorted([*folder.glob("*.safetensors"), *folder.glob(f"{REFERENCE_FOLDER}/**/*")])
    names = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    manifest.files = {name: manifest.files.get(name) or sha256(folder / name) for name in names}
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
    (folder / SEAL).write_text(f"{sha256(folder / MANIFEST)}  {MANIFEST}\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    """Read a manifest without verifying it, for a recording that was just sealed or opened."""
    return Manifest.model_validate_json((folder / MANIFEST).read_bytes())


def open_recording(
    folder: Path, *, within: tuple[str, ...] = ("",), was_cached: bool = False
) -> Recording:
    """Open a recording, and verify the files whose names start with one of `within`.

    Raises DamagedFileError.
    """
    try:
        data = _plain_file(folder, MANIFEST).read_bytes()
        _require_readable_version(folder, data)
        digest = hashlib.sha256(data).hexdigest()
        if digest.encode() not in _plain_file(folder, SEAL).read_bytes():
            raise ValueError(f"{MANIFEST} does not match {SEAL}")
        manifest = Manifest.model_validate_json(data)
        for name, expected in manifest.files.items():
            if name.startswith(within) and sha256(_plain_file(folder, name)) != expected:
                raise ValueError(f"{name} does not match its checksum")
        for path in settings_files(folder / REFERENCE_FOLDER):
            if (name := path.relative_to(folder).as_posix()) not in manifest.files:
                raise ValueError(f"{name} was added to it")
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}"
    except ValidationError as error:
        problem = error.errors()[0]
        reason = f"{MANIFEST}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    except ValueError as error:
        reason = str(error)
    else:
        return Recording(folder, manifest, digest, was_cached)
    raise DamagedFileError(
        f"The recording {folder} can't be trusted: {reason}. Copy or record it again."
    )


def _require_readable_version(folder: Path, data: bytes) -> None:
    try:
        version = parse_json(data.decode())["format_version"]
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{MANIFEST} is cut short or not a manifest") from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise QuantcheckError(
            f"{folder} is a recording of format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade quantcheck."
        )


def _plain_file(folder: Path, name: str) -> Path:
    """The path of a file that a manifest lists. Raises ValueError if missing or outside it."""
    top, *inner = name.split("/")
    if (inner and top != REFERENCE_FOLDER) or ".." in inner or "\\" in name or ":" in name:
        raise ValueError(f"it lists {name}, which is outside it")
    if not (folder / name).is_file():
        raise ValueError(f"{name} is missing")
    return folder / name
