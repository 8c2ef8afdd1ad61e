"""One engine at a time, and one run for equal checks, across the processes of a pytest run."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantcheck import Report, load_report
from quantcheck._options.declared import Outputs
from quantcheck._options.option import options_of
from quantcheck._options.policy import Policy
from quantcheck._options.shell import split_pasted
from quantcheck._options.task_names import task_names
from quantcheck._report.output_files import write_outputs

_FILE_OPTIONS = ("prompts", "baseline")
_PASTED = ("engine_args", "ref_args")
# Variables that steer an engine. Others come and go as tests import libraries.
_ENVIRONMENT = (
    *("QUANTCHECK_", "VLLM_", "HF_", "PYTHONPATH", "PYTORCH_", "TORCH_", "OMP_"),
    *("CUDA_", "NCCL_", "NVIDIA_", "HIP_", "ROCR_"),
)


def run_once(
    check: Callable[..., Report],
    models: Sequence[str | os.PathLike[str]],
    options: dict[str, Any],
    policy: Policy,
    shared: Path,
) -> Report:
    """Run a check under the engine lock, or load the report that an equal one left in `shared`."""
    __tracebackhide__ = True

    def saved_path() -> Path | None:
        key = _key(check.__name__, models, options, policy)
        return shared / f"{key}.json" if key else None

    shared.mkdir(exist_ok=True)
    if (saved := saved_path()) is None or not saved.exists():
        with FileLock(shared / "engine.lock"):
            # While this waited, another worker may have run the same check, or changed a file.
            if (saved := saved_path()) is None or not saved.exists():
                report = check(*models, **options)
                if saved is not None:
                    report.save(saved)
                return report
    report = load_report(saved)
    write_outputs(
        report, {name: options[name] for name in options_of(Outputs) if options.get(name)}
    )
    return report


def _key(
    command: str, models: Sequence[str | os.PathLike[str]], options: dict[str, Any], policy: Policy
) -> str | None:
    """A hash of all that decides a report, or None for a check that must run."""
    if options.get("no_cache"):
        return None
    unseen = (*options_of(Outputs), "progress")
    asked = {name: value for name, value in options.items() if name not in unseen}
    named = [
        value for name in _FILE_OPTIONS for value in (options.get(name), policy.values.get(name))
    ]
    pasted = (values.get(name) for name in _PASTED for values in (options, policy.values))
    named += [split_pasted(line) for line in pasted if line]
    named += [task_names(values.get("tasks")) for values in (options, policy.values)]
    identity = {
        "check": [command, models, asked, policy.path, policy.values],
        "files": [_state(path) for value in (*models, *named) for path in _paths(value)],
        "environment": {k: v for k, v in os.environ.items() if k.startswith(_ENVIRONMENT)},
    }
    try:
        text = json.dumps(identity, sort_keys=True, default=_plain)
    except (TypeError, ValueError):
        return None
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> str:
    """A Dataset or a path as text. Raises TypeError for anything else, such as a generator."""
    # A Dataset's fingerprint changes with its rows.
    return getattr(value, "_fingerprint", None) or os.fspath(value)


def _paths(value: Any) -> Iterator[Path]:
    """The existing paths in a value or an argv, also in `FOLDER:SUBSET` or `--flag=FOLDER`."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str | os.PathLike):
            text = os.fspath(item)
            parts = (text.rpartition(":")[0], text.rpartition("=")[2])
            for part in map(os.path.expanduser, (text, *parts)):
                if os.path.exists(part):
                    yield Path(part)


def _state(path: Path) -> list[Any]:
    """The sizes and times of a path's files. Unlike mtime, ctime can't be set back by a copy."""
    files = [path]
    if path.is_dir():
        files = []
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = [name for name in subfolders if not name.startswith((".", "__"))]
            files += (Path(folder, name) for name in names)
    state = []
    for file in sorted(files):
        with suppress(OSError):
            stat = file.stat()
            state.append([file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    return state
