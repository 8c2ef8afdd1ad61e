"""Rows from CSV and TSV, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from quantcheck._errors import QuantcheckError
from quantcheck._files import MB
from quantcheck._prompts.messages import plain_key
from quantcheck._prompts.rows import COLUMNS, LARGEST_ROW, Row, no_such_column
from quantcheck._prompts.text_files import read_lines

_SEPARATORS = (",", ";", "\t", "|")
# A file with one column has no separator, and commas in its rows need no quotes.
_NO_SEPARATOR = "\x1f"
_MAX_TITLE_ROWS = 20
_MAX_HEAD_LINES = 100

# A record's first line, and its cells up to the last that holds anything.
_Record = tuple[int, list[str]]


def delimited_rows(path: Path, column: str | None) -> Iterator[Row]:
    """The rows of a CSV or TSV file, each a dictionary by column name."""
    lines = read_lines(path)
    head = list(itertools.islice(lines, _MAX_HEAD_LINES))
    if not any(line.strip() for _, line in head):
        return
    csv.field_size_limit(LARGEST_ROW)
    separator, start = _find_header(path, [line for _, line in head], column)
    header_line = head[start - 1][0]
    rest = (line for _, line in itertools.chain(head[start - 1 :], lines))
    records = _records(path, rest, separator, header_line)
    _, names = next(records)
    keys = [plain_key(name) for name in names]
    if twice := [key for key in _wanted(column) if keys.count(key) > 1]:
        raise QuantcheckError(f"{path}, line {header_line}: two columns are named {twice[0]}.")
    for line, cells in records:
        if len(cells) > len(names):
            raise QuantcheckError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} column names. "
                f'Put a text that holds {separator!r} in "double quotes".'
            )
        # Files joined with cat repeat the header.
        if cells != names:
            yield f"{path}, line {line}", dict(itertools.zip_longest(keys, cells, fillvalue=""))


def _wanted(column: str | None) -> list[str]:
    return [plain_key(column)] if column else list(COLUMNS)


def _find_header(path: Path, lines: list[str], column: str | None) -> tuple[str, int]:
    """The separator, and the line that names the prompts' column.

    csv.Sniffer goes by the counts of characters, which prose full of commas misleads.
    """
    likeliest: list[str] = []
    above = dict.fromkeys(_SEPARATORS, 0)
    filled = (
        pair for pair in enumerate(lines, start=1) if not _is_blank(pair[1]) and pair[1][:2] != "# "
    )
    for titles, (number, line) in enumerate(itertools.islice(filled, _MAX_TITLE_ROWS)):
        starts_a_block = titles == 0 or _is_blank(lines[number - 2])
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                names = [plain_key(cell) for cell in cells if cell.strip()]
                # Under a row as full as this one, "text" is a value and not a column's name.
                is_top = above[separator] < max(len(names), 2)
                if is_top and set(names) & set(_wanted(column)):
                    if len(cells) > 1:
                        return separator, number
                    if titles == 1 or starts_a_block:
                        return _NO_SEPARATOR, number
                above[separator] = max(above[separator], len(names))
                if starts_a_block and len(likeliest) < min(len(names), 2):
                    likeliest = names
    raise no_such_column(f"{path}, header", column, likeliest)


def _is_blank(line: str) -> bool:
    return not line.strip(' "' + "".join(_SEPARATORS))


def _records(
    path: Path, lines: Iterator[str], separator: str, first_line: int
) -> Iterator[_Record]:
    ended = (line + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error:
        raise QuantcheckError(
            f"{path}, line {line}: a cell opens with a quote and does not end with one, within "
            f"{LARGEST_ROW // MB} MB. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None
