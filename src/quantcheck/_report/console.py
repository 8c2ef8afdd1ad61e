"""Tables as Rich renderables, and any renderable as plain text."""

import io
from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from quantcheck._report.tables import Table
from quantcheck._report.text import printable


def rich_tables(tables: Iterable[Table], heading: Iterable[str] = ()) -> RenderableType:
    """Lay out the lines of `heading`, then each table that has rows. Nothing is read as markup."""
    parts: list[RenderableType] = [Text(printable(line)) for line in heading]
    for table in tables:
        if not table.rows:
            continue
        grid = RichTable(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
        for header in table.headers:
            grid.add_column(Text(printable(header)), overflow="fold")
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        if parts:
            parts.append(Text())
        parts += [Text(table.title, "bold"), grid]
        if table.note:
            parts.append(Text(printable(table.note), "dim"))
    return Group(*parts)


def plain_text(renderable: RenderableType, width: int = 120) -> str:
    """Render with no colour and no trailing spaces."""
    output = io.StringIO()
    Console(file=output, width=width, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
