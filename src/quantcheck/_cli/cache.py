"""`quantcheck cache`: list or clear the recordings that are kept between runs."""

from datetime import datetime

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantcheck._report.text import counted, printable, size

app = typer.Typer(help="List or clear the cached recordings of references.")


@app.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_recordings()


@app.command("list")
def list_recordings() -> None:
    """Show each recording, the most recently used first."""
    from quantcheck._recording import cache

    root, cap = cache.recordings_folder(), cache.cap_bytes()
    entries = cache.entries(root)
    table = Table("Reference", "Preset", "Prompts", "Engine", "Size", "Last used", box=None)
    table.columns[0].overflow = "fold"
    for entry in entries:
        cells = ["(unfinished or damaged)", "", "", ""]
        if manifest := entry.manifest():
            engine = f"{manifest.engine.name} {manifest.engine.version}"
            cells = [
                manifest.reference.source,
                manifest.preset.name,
                str(len(manifest.prompts)),
                engine,
            ]
        used = f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        table.add_row(*(Text(printable(cell)) for cell in (*cells, size(entry.bytes), used)))
    if entries:
        Console().print(table)
    total = size(sum(entry.bytes for entry in entries))
    _print(f"{counted(len(entries), 'recording')} in {root}: {total}, with a cap of {size(cap)}.")


@app.command()
def clear() -> None:
    """Remove every cached recording that no run is using. Folders from `record` are not touched."""
    from quantcheck._recording import cache

    root = cache.recordings_folder()
    removed = cache.shrink(root, None)
    freed = size(sum(entry.bytes for entry in removed))
    _print(f"Removed {counted(len(removed), 'recording')}, {freed}.")
    if left := cache.entries(root):
        _print(f"Kept {len(left):,}, in use or not yours to remove.")


def _print(text: str) -> None:
    Console().print(Text(printable(text)), soft_wrap=True)
