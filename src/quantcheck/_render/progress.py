"""Progress on standard error: a bar in a terminal, a line for each stage in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


@contextmanager
def showing_progress(title: str, *, enabled: bool) -> Iterator[Callable[[str, float | None], None]]:
    """Gives a function that takes a stage's name, and its share done if that is known."""
    console = Console(stderr=True, quiet=not enabled, highlight=False)
    is_live = enabled and (console.is_terminal or console.is_jupyter)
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
    current = ""

    def update(stage: str, done: float | None) -> None:
        nonlocal current
        if stage != current:
            current = stage
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(f"{title}: {stage}", total=None)
            if not is_live:
                console.print(f"{title}: {stage}", markup=False, style="dim")
        if done is not None:
            bar.update(bar.task_ids[0], total=1.0, completed=done)

    if not is_live:
        yield update
        return
    with bar:
        yield update
