"""Reading and writing the files that users keep."""

import io
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError, trying_to

MB = 10**6
DEEPEST = 64
_PIECE = 2**16
# At one level. YAML's aliases can make billions of a few lines.
_MOST_ITEMS = 10**7


def read_text(path: Path, largest: int) -> str:
    """A text file as editors save it: UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    parts, size = [], 0
    for _, part in read_pieces(path):
        parts.append(part)
        if (size := size + len(part)) > largest:
            raise QuantcheckError(f"{path} is over the limit of {largest // MB:,} MB.")
    return "".join(parts)


def read_pieces(path: Path) -> Iterator[tuple[int, str]]:
    """Its lines with their numbers and ends. A long line comes in several pieces."""
    number = 1
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while piece := text.readline(_PIECE):
                # Bytes that did not decode can't be encoded.
                piece.encode()
                yield number, piece
                number += piece.endswith("\n")
    except OSError as error:
        raise QuantcheckError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise QuantcheckError(
            f"{path}, line {number}: not UTF-8. Save the file as UTF-8."
        ) from None


def require_shallow(value: Any, origin: str) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        nested = (it for it in level if isinstance(it, dict | list))
        items = (item for it in nested for item in (it.values() if isinstance(it, dict) else it))
        level = list(itertools.islice(items, _MOST_ITEMS + 1))
        if not level:
            return
        if len(level) > _MOST_ITEMS:
            raise QuantcheckError(f"{origin}: it holds over {_MOST_ITEMS:,} items.")
    raise QuantcheckError(f"{origin}: it is nested too deeply. The limit is {DEEPEST} levels.")


def parse_json(text: str) -> Any:
    """json.loads, with every way that it can refuse raised as ValueError."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def require_writable(path: Path) -> None:
    """Fail now, not after the engines have run, if `write_atomically` would."""
    if os.path.isdir(path):
        raise QuantcheckError(f"Can't write {path}: it is a folder.")
    if is_stream(path):
        return
    scratch = scratch_beside(path)
    with trying_to("write", path):
        scratch.touch()
        scratch.unlink()


def write_atomically(path: Path, text: str) -> None:
    """Replace the file whole or not at all. It keeps its mode."""
    scratch = scratch_beside(path)
    with trying_to("write", path):
        if is_stream(path):
            path.write_text(text, encoding="utf-8")
            return
        try:
            scratch.write_text(text, encoding="utf-8")
            with suppress(FileNotFoundError):
                shutil.copymode(path, scratch)
            os.replace(scratch, os.path.realpath(path))
        finally:
            scratch.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """A device or pipe, such as /dev/stdout, which must be written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def scratch_beside(path: Path) -> Path:
    return Path(os.path.realpath(path)).parent / f".quantcheck-{uuid.uuid4().hex}.partial"
