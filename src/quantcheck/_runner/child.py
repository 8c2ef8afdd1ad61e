"""The child process: `python -m quantcheck._runner.child JOB.json`.

Under `--stand-by ENGINE IS_UNCOMPILED` it imports the engine first, and is then sent its job.
"""

import gc
import json
import os
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from quantcheck._engines.registry import ENGINES
from quantcheck._errors import QuantcheckError, UnmeasurableError, describe, is_own_bug
from quantcheck._runner.crash import root_cause, root_error
from quantcheck._runner.job import RESULT, Job
from quantcheck._runner.process import EventPipe

_STARTING = "starting the engine"


def _perform(job: Job, job_path: Path, events: EventPipe) -> None:
    from quantcheck._runner.tasks import perform

    result = perform(job, events.send)
    job_path.with_name(RESULT).write_text(result.model_dump_json(), encoding="utf-8")
    events.send(finished=True)


def main(
    job_path: Path,
    work: Callable[[Job, Path, EventPipe], None] = _perform,
    events: EventPipe | None = None,
) -> None:
    events = events or EventPipe()
    try:
        job = Job.model_validate_json(job_path.read_bytes())
        events.send(stage=_STARTING)
        _before_imports(job.startup.is_uncompiled)
        if failure := _torch_failure():
            raise QuantcheckError(f"torch is installed but does not start ({failure}).")
        work(job, job_path, events)
    except (Exception, SystemExit) as error:
        # The log's disk may be what is full.
        with suppress(OSError):
            traceback.print_exc()
        if isinstance(error, QuantcheckError):
            events.send(refusal=str(error))
        elif isinstance(error, UnmeasurableError):
            events.send(crash=str(error), is_unmeasurable=True)
        else:
            events.send(crash=root_error(error), is_bug=is_own_bug(root_cause(error)))
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # An engine's orderly shutdown can hang. The parent ends whatever is left.
    os._exit(0)


def stand_by(engine: str, is_uncompiled: str) -> None:
    events = EventPipe()
    events.send(stage=_STARTING)
    _before_imports(is_uncompiled == "True")
    # The job meets the same error, and reports it.
    with suppress(Exception):
        if not _torch_failure():
            import_module("quantcheck._runner.tasks")
            pkgutil.resolve_name(ENGINES[engine].engine_class)
            for name in ENGINES[engine].prewarm_modules:
                import_module(name)
    job_path, log = map(Path, json.loads(events.requests.get()))
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ["TMPDIR"] = tempfile.tempdir = str(job_path.parent)
    main(job_path, events=events)


@cache
def _torch_failure() -> str | None:
    """Why torch can't be imported. It is tried once, since a second try gives another error."""
    try:
        import_module("torch")
    except Exception as error:  # It reads settings and loads libraries, which raise what they like.
        return describe(error)
    return None


def _before_imports(is_uncompiled: bool) -> None:
    if is_uncompiled:
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
    # The imports make millions of objects that never die, and each collection walks them all.
    gc.disable()


if __name__ == "__main__":
    stand_by(*sys.argv[2:]) if sys.argv[1] == "--stand-by" else main(Path(sys.argv[1]))
