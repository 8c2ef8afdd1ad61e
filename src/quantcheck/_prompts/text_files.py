"""Rows from plain text, JSON and JSON Lines."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._files import parse_json, read_text
from quantcheck._prompts.messages import plain_key
from quantcheck._prompts.rows import COLUMNS, Row

_JSON_ROW = re.compile(rf'\s*\{{.*"({"|".join(COLUMNS)})"\s*:')


def read_lines(path: Path, *, unfenced: bool = True) -> list[str]:
    """A code fence around the whole file is blanked, so that lines keep their numbers."""
    # Not splitlines(): a JSON string may hold U+2028 and other separators as they are.
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    # Files joined with cat keep each part's BOM, and DOS tools end a file with Ctrl-Z.
    lines = [line.strip("\ufeff\x1a") for line in lines]
    filled = [number for number, line in enumerate(lines) if line.strip()]
    if unfenced and filled and all(lines[filled[end]].startswith("```") for end in (0, -1)):
        lines[filled[0]] = lines[filled[-1]] = ""
    return lines


def text_rows(path: Path, column: str | None) -> Iterator[Row]:
    lines = read_lines(path, unfenced=False)
    if _JSON_ROW.match(next(filter(str.strip, lines), "")):
        # Notepad saves prompts.jsonl as prompts.jsonl.txt.
        yield from json_rows(path, column)
        return
    if column is not None and plain_key(column) not in ("prompt", "text"):
        raise QuantcheckError(
            f"{path} has no column {column}. Each line is a prompt, or with "
            "--prompts-column text a text that is scored as it stands."
        )
    for number, line in enumerate(lines, start=1):
        if "\0" in line:
            raise QuantcheckError(f"{path}, line {number}: a NUL character. Is this a text file?")
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def json_rows(path: Path, column: str | None) -> Iterator[Row]:
    """One document or a row on each line, whatever the file is called."""
    lines = ["" if line.lstrip().startswith("//") else line for line in read_lines(path)]
    filled = [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]
    if not filled:
        return
    if len(filled) > 1 and not _opens_a_document(filled[0][1], filled[1][1]):
        for number, line in filled:
            yield f"{path}, line {number}", _parsed(line, path, number)
        return
    document = _parsed("\n".join(lines), path, 1)
    rows = _rows_in(document, column)
    if rows is None:
        yield f"{path}, line {filled[0][0]}", document
    for number, row in enumerate(rows or (), start=1):
        yield f"{path}, row {number}", row


def _opens_a_document(first: str, second: str) -> bool:
    """As against a first row that is merely damaged, which the next row's brace gives away."""
    try:
        parse_json(first)
    except ValueError:
        return first.startswith("[") or first.endswith("[") or not second.startswith("{")
    return False


def _rows_in(document: Any, column: str | None) -> list[Any] | None:
    """None if the document is one row itself."""
    if isinstance(document, list):
        is_one = bool(document) and all(map(_is_part_of_a_row, document)) and column is None
        return None if is_one else document
    wanted = {plain_key(column)} if column else set(COLUMNS)
    if not isinstance(document, dict) or wanted & set(map(plain_key, document)):
        return None
    lists = [value for value in document.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 and _is_wrapper(document, lists[0]) else None


def _is_part_of_a_row(item: Any) -> bool:
    """A token id or a message."""
    if not isinstance(item, dict):
        return isinstance(item, int)
    return {"role", "content"} <= set(item) or {"from", "value"} <= set(item)


def _is_wrapper(document: dict[str, Any], rows: list[Any]) -> bool:
    """`{"question": ..., "choices": ["a", "b"]}` is a row, and its choices are not prompts."""
    return len(document) == 1 or all(isinstance(row, dict) for row in rows)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        line, at = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "pos", 0)
        if re.search(r",\s*[]}]?\Z", text[: at + 1]):
            advice = "Remove the comma after the last item."
        else:
            advice = 'A row looks like {"prompt": "Hello"}; plain lines go in a .txt file.'
        raise QuantcheckError(
            f"{path}, line {line}: not JSON ({getattr(error, 'msg', error)}). {advice}"
        ) from None
