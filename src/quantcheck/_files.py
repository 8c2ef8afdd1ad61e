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
# The limit at one level of nesting. YAML's aliases can make billions of a few lines.
_MAX_ITEMS = 10**7


def read_text(path: Path, largest: int) -> str:
    """Read a text file as editors save it: UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    parts, size = [], 0
    for _, part in read_pieces(path):
        parts.append(part)
        if (size := size + len(part)) > largest:
            raise QuantcheckError(f"{path} is over the limit of {largest // MB:,} MB.")
    return "".join(parts)


def read_pieces(path: Path) -> Iterator[tuple[int, str]]:
    """Yield a text file's lines, numbered and with their ends. A long one comes in pieces."""
    number = 1
    try:
        with trying_to("read", path), path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while piece := text.readline(_PIECE):
                # Bytes that did not decode can't be encoded.
                piece.encode()
                yield number, piece
                number += piece.endswith("\n")
    except UnicodeError:
        raise QuantcheckError(
            f"{path}, line {number}: not UTF-8. Save the file as UTF-8."
        ) from None


def require_shallow(value: Any, origin: str) -> None:
    """Refuse parsed JSON, YAML or TOML that is too deep or too wide to walk safely."""
    level = [value]
    for _ in range(DEEPEST + 1):
        nested = (node for node in level if isinstance(node, dict | list))
        items = (
            item for node in nested for item in (node.values() if isinstance(node, dict) else node)
        )
        level = list(itertools.islice(items, _MAX_ITEMS + 1))
        if not level:
            return
        if len(level) > _MAX_ITEMS:
            raise QuantcheckError(f"{origin}: it holds over {_MAX_ITEMS:,} items.")
    raise QuantcheckError(f"{origin}: it is nested too deeply. The limit is {DEEPEST} levels.")


def parse_json(text: str) -> Any:
    """json.loads, with every way that it can refuse raised as ValueError."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def json_or_text(text: str) -> Any:
    """The value that a text spells in JSON, or the text itself if it is not JSON."""
    with suppress(ValueError):
        return parse_json(text)
    return text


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
    """Replace a file whole or not at all, and keep its mode."""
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
    """Whether a path is a device or a pipe, such as /dev/stdout, and so must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def scratch_beside(path: Path) -> Path:
    """An unused temporary path in the same folder, from which a rename is atomic."""
    return Path(os.path.realpath(path)).parent / f".quantcheck-{uuid.uuid4().hex}.partial"
