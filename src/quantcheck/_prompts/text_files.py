"""Rows from plain text, JSON and JSON Lines."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, parse_json, read_pieces
from quantcheck._prompts.messages import plain_key
from quantcheck._prompts.rows import COLUMNS, LARGEST_ROW, Row

_JSON_ROW = re.compile(rf'\s*\{{.*"({"|".join(COLUMNS)})"\s*:')
# A list of rows, bare or as an object's first value.
_LIST_START = re.compile(r'\s*(?:\{\s*"([^".\\]*)"\s*:\s*)?\[')
# A line takes this much memory beyond its text.
_LINE_COST = 16
_Lines = Iterator[tuple[int, str]]


def read_lines(path: Path) -> _Lines:
    """A file's lines with their numbers. A code fence around the whole file is left out."""
    return _unfenced(_bounded_lines(read_pieces(path), path))


def text_rows(path: Path, column: str | None) -> Iterator[Row]:
    """The rows of a .txt file: one for each line that is not blank."""
    start, pieces = _peeked(read_pieces(path))
    if _JSON_ROW.match(start):
        # Notepad saves prompts.jsonl as prompts.jsonl.txt.
        yield from _json_rows(pieces, path, column)
        return
    if column is not None and plain_key(column) not in ("prompt", "text"):
        raise QuantcheckError(
            f"{path} has no column {column}. Each line is a prompt, or with "
            "--prompts-column text a text that is scored as it stands."
        )
    for number, line in _bounded_lines(pieces, path):
        if "\0" in line:
            raise QuantcheckError(f"{path}, line {number}: a NUL character. Is this a text file?")
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def json_rows(path: Path, column: str | None) -> Iterator[Row]:
    """The rows of one JSON document or of JSON Lines, whatever the file is called."""
    return _json_rows(read_pieces(path), path, column)


def _json_rows(pieces: _Lines, path: Path, column: str | None) -> Iterator[Row]:
    head, size = [], 0
    for piece in pieces:
        head.append(piece)
        if (size := size + len(piece[1]) + _LINE_COST) > 2 * LARGEST_ROW:
            break
    # Enough to tell which of the two it is.
    start = list(itertools.islice(_content_lines(_unfenced(_joined(iter(head)))), 2))
    pieces = itertools.chain(head, pieces)
    if len(start) > 1 and not _opens_a_document(start[0][1], start[1][1]):
        for number, line in _content_lines(_unfenced(_bounded_lines(pieces, path))):
            yield f"{path}, line {number}", _parsed(line, path, number)
        return
    if not start:
        return
    rows: Iterable[Any] | None
    if size > 2 * LARGEST_ROW:
        # A document this large is streamed.
        rows = _streamed_rows(
            (text for _, text in pieces),
            _LIST_START.match("".join(line[1][:999] for line in start)),
            path,
        )
    else:
        lines = dict(_content_lines(_unfenced(_joined(pieces))))
        text = "\n".join(lines.get(number, "") for number in range(1, max(lines) + 1))
        document = _parsed(text, path, 1)
        if (rows := _rows_in(document, column)) is None:
            yield f"{path}, line {start[0][0]}", document
    for number, row in enumerate(rows or (), start=1):
        yield f"{path}, row {number}", row


def _streamed_rows(
    pieces: Iterator[str], opening: re.Match[str] | None, path: Path
) -> Iterator[Any]:
    """The rows of a JSON document that is too large to parse whole."""
    import ijson

    rows, size = ijson.sendable_list(), 0
    prefix = "item" if not opening or opening[1] is None else f"{opening[1]}.item"
    parser = ijson.items_coro(rows, prefix, use_float=True)
    try:
        for piece in pieces:
            parser.send(piece.encode())
            size = 0 if rows else size + len(piece)
            if size > LARGEST_ROW:
                raise _too_large(str(path))
            yield from rows
            rows.clear()
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        raise QuantcheckError(f"{path} is not JSON ({str(error).splitlines()[0]}).") from None


def _peeked(pieces: _Lines) -> tuple[str, _Lines]:
    """The first piece that holds anything, and the pieces from that one on."""
    for number, text in pieces:
        if text.strip():
            return text, itertools.chain([(number, text)], pieces)
    return "", pieces


def _joined(pieces: _Lines) -> _Lines:
    """Join the pieces of each line, and drop its line end."""
    for number, parts in itertools.groupby(pieces, key=lambda piece: piece[0]):
        # Files joined with cat keep each part's BOM, and DOS tools end a file with Ctrl-Z.
        yield number, "".join(text for _, text in parts).removesuffix("\n").strip("\ufeff\x1a")


def _bounded_lines(pieces: _Lines, path: Path) -> _Lines:
    """Join the pieces of each line, and refuse a line that is over the limit for a row."""

    def bounded() -> _Lines:
        size = 0
        for number, text in pieces:
            if (size := size + len(text)) > LARGEST_ROW:
                raise _too_large(f"{path}, line {number}")
            yield number, text
            size = 0 if text.endswith("\n") else size

    return _joined(bounded())


def _unfenced(lines: _Lines) -> _Lines:
    """Drop a code fence around the whole file.

    Only a file that opens with a fence has a closing one, which nothing follows.
    """
    first, lines = _peeked(lines)
    is_fenced = first.startswith("```")
    held: list[tuple[int, str]] = []
    for number, line in itertools.islice(lines, is_fenced, None):
        if line.strip():
            yield from held
            held.clear()
        if is_fenced and (line.startswith("```") or held):
            held.append((number, line))
        else:
            yield number, line


def _content_lines(lines: _Lines) -> _Lines:
    """The stripped lines that are neither blank nor `//` comments."""
    stripped = ((number, line.strip()) for number, line in lines)
    return (pair for pair in stripped if pair[1] and not pair[1].startswith("//"))


def _too_large(origin: str) -> QuantcheckError:
    return QuantcheckError(
        f"{origin}: a row is over the limit of {LARGEST_ROW // MB} MB. Put one row on each line."
    )


def _opens_a_document(first: str, second: str) -> bool:
    """Whether the first line opens a JSON document of several lines.

    A first row of JSON Lines that is merely damaged is given away by the next row's brace.
    """
    try:
        parse_json(first)
    except ValueError:
        return first.startswith("[") or first.endswith("[") or not second.startswith("{")
    return False


def _rows_in(document: Any, column: str | None) -> list[Any] | None:
    """The list of rows in a JSON document, or None if the document is one row itself."""
    if isinstance(document, list):
        is_one = bool(document) and all(map(_is_part_of_a_row, document)) and column is None
        return None if is_one else document
    wanted = {plain_key(column)} if column else set(COLUMNS)
    if not isinstance(document, dict) or wanted & set(map(plain_key, document)):
        return None
    lists = [value for value in document.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 and _is_wrapper(document, lists[0]) else None


def _is_part_of_a_row(item: Any) -> bool:
    """Whether a list's item is a token id or a message, and so no row of its own."""
    if not isinstance(item, dict):
        return isinstance(item, int)
    return {"role", "content"} <= set(item) or {"from", "value"} <= set(item)


def _is_wrapper(document: dict[str, Any], rows: list[Any]) -> bool:
    """Whether an object only wraps a list of rows.

    `{"question": ..., "choices": ["a", "b"]}` is a row, and its choices are not prompts.
    """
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
