"""From what the user typed, a folder or a Hub id, to a folder on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from quantcheck._checkpoint.hub import Access, Remote, download
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._options.masking import masked_url

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")
# With its scheme, or without it and with a login or a query.
_URL = re.compile(r"://|^[^/]*:[^/]*@|\?\w+=")

# What marks a folder as a recording, and not a checkpoint.
MANIFEST, SEAL, REFERENCE_FOLDER = "recording.json", "recording.sha256", "reference"

GGUF_ADVICE = "Serve it, as with llama-server, and give its URL to `compare` or `smoke`."


@dataclass(frozen=True, slots=True)
class Located:
    """A model's folder on this machine. `source` is the folder or Hub id that the user gave."""

    source: str
    folder: Path
    revision: str | None = None
    # Where to read the weights that are not in the folder.
    remote: Remote | None = None

    def read(self, path: Path, start: int, length: int) -> tuple[bytes, int]:
        """A range of bytes of one of the model's files, and the file's size."""
        if path.is_file():
            with path.open("rb") as file:
                file.seek(start)
                return file.read(length), os.fstat(file.fileno()).st_size
        if self.remote is None:
            raise FileNotFoundError(path)
        return self.remote.read(path.relative_to(self.folder).as_posix(), start, length)


def locate(
    source: str,
    *,
    revision: str | None = None,
    access: Access | None = None,
    with_code: bool = False,
    with_weights: bool = True,
) -> Located:
    """Find a model's folder, or download it. `revision` is for a Hub id that names none."""
    if not source.strip():
        raise QuantcheckError("A model's name is empty: give a folder or a Hub id.")
    if _URL.search(source) and not os.path.exists(source):
        shown = masked_url(source if "://" in source else f"http://{source}")
        raise QuantcheckError(f"{shown} is a URL. Give a folder or a Hub id here.")
    path = Path(source).expanduser()
    with trying_to("read", source):
        if path.is_dir():
            return Located(source, path.resolve())
        if source.lower().endswith(".gguf") or _starts_as_gguf(path):
            raise QuantcheckError(f"{source} is a GGUF file. {GGUF_ADVICE}")
        if path.exists():
            raise QuantcheckError(f"{source} is a file. Give the checkpoint's folder instead.")
    if (named := hub_id(source)) is None:
        raise QuantcheckError(f"There is no folder {source}.")
    repo, revision, access = named[0], named[1] or revision, access or Access()
    folder = download(repo, revision, access, weights=with_weights, code=with_code)
    remote = None if with_weights else Remote(repo, folder.name, access)
    return Located(source, folder, folder.name, remote)


def hub_id(source: str) -> tuple[str, str | None] | None:
    """The repository and revision that `org/model@revision` names, unless it is a path here."""
    named = _HUB_ID.fullmatch(source)
    return (named["repo"], named["revision"]) if named and not os.path.exists(source) else None


def is_recording(folder: Path) -> bool:
    is_marked = any(os.path.exists(folder / name) for name in (MANIFEST, SEAL))
    return is_marked and not os.path.exists(folder / "config.json")


def _starts_as_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
