"""From `--tasks` to lm-eval's task objects. What is missing, or runs code unasked, is refused."""

import io
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
import yaml
from lm_eval.tasks import TaskManager

from quantcheck._errors import QuantcheckError, explained
from quantcheck._files import MB, read_text
from quantcheck._options.task_names import is_task_file
from quantcheck._wording import did_you_mean

# lm-eval's own defaults, for Python's generator and for NumPy's and the few-shot examples.
_PYTHON_SEED, SEED = 0, 1234


@contextmanager
def as_lm_eval_runs() -> Iterator[None]:
    """Seed the global generators as lm-eval does, and hide its progress bars, for a while."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(SEED)
    try:
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            # Or even a local file's loading would be counted on the Hub.
            patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def load(names: list[str], *, may_run_code: bool) -> dict[str, Any]:
    """Return what `TaskManager.load` does: `tasks` and `groups`, each by name."""
    files = [Path(name).expanduser() for name in names if is_task_file(name)]
    # A group's members are found by name, among lm-eval's own tasks and beside its file.
    groups = [path.resolve().parent for path in files if _values(list(_nodes(path)), "group")]
    with as_lm_eval_runs():
        manager = TaskManager(
            include_path=groups or None, include_defaults=bool(groups) or len(files) < len(names)
        )
    specs = [spec for name in names for spec in _specs(name, manager)]
    for spec in specs:
        if not may_run_code and _runs_code(spec, manager, groups, set()):
            raise QuantcheckError(
                f"The task {spec} runs code: its own, or what the model writes. If you trust it, "
                "pass --confirm-run-unsafe-code."
            )
    loaded: dict[str, Any] = {"tasks": {}, "groups": {}}
    for spec in dict.fromkeys(specs):
        with explained(f"The task {spec} does not load"), as_lm_eval_runs():
            one = manager.load([spec])
        if not one["tasks"]:
            raise QuantcheckError(f"{spec} holds no task.")
        if twice := one["tasks"].keys() & loaded["tasks"].keys():
            raise QuantcheckError(f"--tasks names {min(twice)} twice, once through {spec}.")
        loaded = {key: held | one[key] for key, held in loaded.items()}
    return loaded


def _specs(name: str, manager: Any) -> list[str]:
    """The file, or the tasks, groups and tags, that a name stands for. It may be a glob."""
    if is_task_file(name):
        # lm-eval loads a group only by its name.
        path = Path(name).expanduser().resolve()
        own = (group for group in manager.all_groups if manager.task_index[group].yaml_path == path)
        return [next(own, name)]
    if matches := manager.match_tasks([name]):
        return list(matches)
    raise QuantcheckError(
        f"lm-eval has no task named {name}.{did_you_mean(name, manager.all_tasks)} A task of your "
        "own is the path of its .yaml file."
    )


def _runs_code(spec: str, manager: Any, own_folders: list[Path], seen: set[str]) -> bool:
    """Whether a task or any of a group's is marked `unsafe_code`, or brings Python of its own.

    This is told before it is loaded, since loading imports that Python.
    """
    if spec in seen:
        return False
    seen.add(spec)
    entry = manager.task_index.get(spec)
    path = entry.yaml_path if entry else Path(spec).expanduser() if is_task_file(spec) else None
    if path is None:
        members = sorted(entry.tags) if entry else []
    else:
        nodes = list(_nodes(path))
        is_own = entry is None or any(path.is_relative_to(folder) for folder in own_folders)
        is_marked = any(
            str(node.value).lower() != "false" for node in _values(nodes, "unsafe_code")
        )
        if is_marked or (is_own and any(node.tag == "!function" for node in nodes)):
            return True
        groups = _values(nodes, "group")
        members = _texts([*groups, *_values(nodes, "task")]) if groups else []
    return any(_runs_code(member, manager, own_folders, seen) for member in members)


def _nodes(path: Path, including: tuple[Path, ...] = ()) -> Iterator[yaml.Node]:
    """Yield every node of a task's file, and of those that it includes. Nothing is constructed."""
    if path.resolve() in including:
        raise QuantcheckError(f"{path} includes itself.")
    text = read_text(path, 16 * MB)
    with explained(f"{path} is not YAML"):
        root = yaml.compose(text, yaml.CSafeLoader)
    found = {id(root): root} if root else {}
    for node in (queue := list(found.values())):
        inner = [] if isinstance(node, yaml.ScalarNode) else node.value
        for child in (one for item in inner for one in (item if type(item) is tuple else [item])):
            if id(child) not in found:
                found[id(child)] = child
                queue.append(child)
    yield from queue
    for included in _texts(_values(queue, "include")):
        yield from _nodes(path.parent / included, (*including, path.resolve()))


def _values(nodes: list[yaml.Node], name: str) -> list[yaml.Node]:
    pairs = (pair for node in nodes if isinstance(node, yaml.MappingNode) for pair in node.value)
    return [value for key, value in pairs if key.value == name]


def _texts(values: list[yaml.Node]) -> list[str]:
    """The strings among these values, and in those that are lists."""
    items = (
        item
        for value in values
        for item in (value.value if isinstance(value, yaml.SequenceNode) else [value])
    )
    return [item.value for item in items if isinstance(item, yaml.ScalarNode)]
