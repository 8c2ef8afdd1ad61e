"""Progress: a bar in a terminal or a notebook, and a line for each stage in a log."""

import io
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, ClassVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

_NOTEBOOK_SECONDS = 0.5
# Takes a stage's name, and the fraction of it that is done if that is known.
OnProgress = Callable[[str, float | None], None]


@contextmanager
def showing_progress(title: str, *, enabled: bool) -> Iterator[OnProgress]:
    """Show progress. Yields a function of a stage's name, and the fraction done if it is known."""
    console = Console(stderr=True, quiet=not enabled, highlight=False)
    in_notebook = enabled and console.is_jupyter
    is_live = enabled and console.is_terminal and not in_notebook
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        disable=not is_live,
    )
    current, line = "", _NotebookLine()

    def update(stage: str, done: float | None) -> None:
        nonlocal current
        if stage != current:
            current = stage
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(f"{title}: {stage}", total=None)
            if not (is_live or in_notebook):
                console.print(f"{title}: {stage}", markup=False, style="dim")
        if done is not None:
            bar.update(bar.task_ids[0], total=1.0, completed=done)
        if in_notebook:
            line.show(bar)

    try:
        with bar if is_live else nullcontext():
            yield update
    finally:
        line.clear()


class _NotebookLine:
    """A cell's one output, which is rewritten. Rich's own bar needs ipywidgets."""

    # The cell that was last given one, and that output.
    _latest: ClassVar[tuple[int, Any] | None] = None

    def __init__(self) -> None:
        self._when = -math.inf

    def show(self, bar: Progress) -> None:
        if time.monotonic() - self._when >= _NOTEBOOK_SECONDS:
            plain = Console(file=(text := io.StringIO()), force_jupyter=False, color_system=None)
            plain.print(bar.get_renderable())
            self._write(text.getvalue().strip())

    def clear(self) -> None:
        if self._when > -math.inf:
            self._write("")

    def _write(self, text: str) -> None:
        ipython, shown = sys.modules["IPython"], {"text/plain": text}
        cell, latest = ipython.get_ipython().execution_count, _NotebookLine._latest
        if latest and latest[0] == cell:
            latest[1].update(shown, raw=True)
        else:
            handle = import_module("IPython.display").display(shown, raw=True, display_id=True)
            _NotebookLine._latest = cell, handle
        self._when = time.monotonic()
