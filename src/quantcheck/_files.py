"""Reading and writing the files that users keep."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise QuantcheckError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise QuantcheckError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None


def parse_json(text: str) -> Any:
    """json.loads, with every way that it can refuse raised as ValueError."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def require_writable(path: Path) -> None:
    """Fail now, not after the engines have run, if `write_atomically` would."""
    if path.is_dir():
        raise QuantcheckError(f"Can't write {path}: it is a folder.")
    if _is_stream(path):
        return
    scratch = scratch_beside(path)
    try:
        scratch.touch()
        scratch.unlink()
    except OSError as error:
        raise QuantcheckError(f"Can't write {path}: {error.strerror}.") from None


def require_safe_outputs(
    outputs: Mapping[str, str | os.PathLike[str] | None], inputs: Mapping[Path, str]
) -> None:
    """`outputs` is by flag, and `inputs` says what each file is. Nothing is written yet."""
    taken = {path.expanduser(): f"{what} in {path}" for path, what in inputs.items()}
    for flag, given in outputs.items():
        if given is None:
            continue
        path = Path(given).expanduser()
        require_writable(path)
        for other, what in taken.items():
            both_exist = os.path.exists(path) and os.path.exists(other)
            is_same = path.samefile(other) if both_exist else path.resolve() == other.resolve()
            if is_same and not _is_stream(path):
                raise QuantcheckError(f"{flag} would overwrite {what}.")
        taken[path] = f"the file that {flag} writes"


def write_atomically(path: Path, text: str) -> None:
    """Replace the file whole or not at all."""
    scratch = scratch_beside(path)
    try:
        if _is_stream(path):
            path.write_text(text, encoding="utf-8")
            return
        try:
            scratch.write_text(text, encoding="utf-8")
            os.replace(scratch, path.resolve())
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise QuantcheckError(f"Can't write {path}: {error.strerror}.") from None


def _is_stream(path: Path) -> bool:
    """A device or pipe, such as /dev/stdout, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def scratch_beside(path: Path) -> Path:
    return path.resolve().parent / f".quantcheck-{uuid.uuid4().hex}.partial"
