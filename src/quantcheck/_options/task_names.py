"""The value of `--tasks`: lm-eval's names, and the paths of task files."""

import os
from collections.abc import Sequence

from quantcheck._errors import QuantcheckError

TaskList = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def task_names(tasks: TaskList | None) -> list[str]:
    """Split a value at its commas. A file whose name has one is found as it stands."""
    if tasks is None:
        return []
    listed = [tasks] if isinstance(tasks, str | os.PathLike) else tasks
    given = (os.fspath(one) for one in listed)
    parts = (
        part for text in given for part in ([text] if os.path.isfile(text) else text.split(","))
    )
    if names := list(dict.fromkeys(filter(None, map(str.strip, parts)))):
        return names
    raise QuantcheckError("--tasks names no task.")


def is_task_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) or "/" in name or os.sep in name
